"""Hashes that users have stored keep their values, also when a key is added."""

import json

import pytest

from capsight.config import code
from capsight.config.fingerprint import fingerprint
from capsight.config.loading import config_from_presets
from capsight.config.sections.tasks import KnnTask
from capsight.evaluation.signature import signature
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.run_state import RunState, identity
from capsight.pipeline.sweeps.trials import trial_key
from support import FIXTURES, context

RELEASED = json.loads((FIXTURES / "released/hashes.json").read_text())


@pytest.mark.parametrize("case", RELEASED["configs"], ids=lambda case: case["preset"])
def test_a_run_and_a_trial_are_known_as_the_release_knew_them(case, tmp_path, monkeypatch):
    monkeypatch.setattr(code, "REVISIONS", [])  # Each is meant to change the keys that it affects.
    config = config_from_presets([case["preset"]], case["overrides"])
    assert RunState.of(WorkspacePaths(tmp_path), identity(config, {})).folder.name == case["run"]
    assert trial_key(tmp_path, config) == case["trial"]


@pytest.mark.parametrize("kind", RELEASED["signatures"])
def test_a_score_is_signed_as_the_release_signed_it(kind):
    task = {"kind": kind, "data": str(FIXTURES / "formats/2/prepared"), "split": "val"}
    task |= {"step_limit": 2} if kind == "retrieval" else {}  # The release's default.
    config = config_from_presets([], {"evaluate.a": task | {"reading": {"images": "a"}}})
    is_the_same = signature(config.evaluate["a"], context(None)) == RELEASED["signatures"][kind]
    assert is_the_same == (kind != "detection")  # The release rounded its boxes.


def test_a_stopped_search_is_found_although_its_checks_default_changed():
    known_by = identity(config_from_presets(["search"]), {})
    assert known_by["train.checks.tasks.retrieval.step_limit"] is None


def test_a_new_key_counts_only_once_it_is_set():
    later = type(
        "KnnTask", (KnnTask,), {"__annotations__": {"new": int}, "new": 3, "__module__": __name__}
    )
    for old_defaults in (True, False):
        released, unset, given = (
            fingerprint(task, old_defaults=old_defaults)
            for task in (KnnTask(data="a"), later(data="a"), later(data="a", new=4))
        )
        assert released == unset != given
