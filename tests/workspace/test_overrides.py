import sys
import threading

import pytest
from dvc.utils.serialize import load_yaml

from capsight.config.loading import load_config
from capsight.errors import CapsightError
from capsight.workspace.overrides import exclusive_run
from capsight.workspace.paths import WorkspacePaths
from support import sh

PARAMS = b"# mine\r\ntrain:\r\n    steps: 5   # few\r\n    seed: 1\r\n"


@pytest.fixture
def params(tmp_path):
    (tmp_path / "params.yaml").write_bytes(PARAMS)
    return tmp_path / "params.yaml"


def test_overrides_last_for_the_run_even_if_it_fails(params):
    def fail():
        with exclusive_run(WorkspacePaths(params.parent), {"train.steps": 9}, print) as config:
            assert config == load_config(params)
            assert config.train.steps == 9
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    assert params.read_bytes() == PARAMS


def test_a_wrong_override_touches_nothing(params):
    with (
        pytest.raises(CapsightError),
        exclusive_run(WorkspacePaths(params.parent), {"train.stpes": 9}, print),
    ):
        pass
    assert params.read_bytes() == PARAMS


def test_edits_made_during_a_run_are_kept(params):
    with exclusive_run(
        WorkspacePaths(params.parent), {"train.steps": 9, "images.resolution": 64}, print
    ):
        params.write_text(params.read_text().replace("seed: 1", "seed: 2"))
    config = load_config(params)
    assert (config.train.steps, config.train.seed, config.images.resolution) == (5, 2, 224)


def test_the_next_run_cleans_up_after_a_killed_one(params):
    program = """
import os, pathlib
from capsight.workspace.overrides import exclusive_run
from capsight.workspace.paths import WorkspacePaths
with exclusive_run(WorkspacePaths(pathlib.Path.cwd()), {"train.steps": 9}, print):
    os._exit(1)
"""
    sh(sys.executable, "-c", program, cwd=params.parent, succeeds=False)
    assert load_config(params).train.steps == 9
    with exclusive_run(WorkspacePaths(params.parent), {}, print) as config:
        assert config.train.steps == 5


def test_a_second_run_waits_and_sees_none_of_the_firsts_overrides(params):
    waiting, seen = threading.Event(), []

    def second():
        with exclusive_run(WorkspacePaths(params.parent), {}, lambda _: waiting.set()) as config:
            seen.append(config.train.steps)

    thread = threading.Thread(target=second)
    with exclusive_run(WorkspacePaths(params.parent), {"train.steps": 9}, print):
        thread.start()
        assert waiting.wait(60)
    thread.join()
    assert seen == [5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("data", ["", ", data: artifacts/prepared"])
def test_dvc_gets_a_file_that_it_can_read_however_it_was_saved(params, encoding, data):
    params.write_text(
        f"evaluate:\n  a: {{kind: retrieval{data}}}  # café\n", encoding, newline="\r\n"
    )
    saved = params.read_bytes()
    with exclusive_run(WorkspacePaths(params.parent), {}, print):
        assert load_yaml(params)["evaluate"]["a"]["data"] == "artifacts/prepared"
    assert params.read_bytes() == saved
