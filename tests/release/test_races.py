"""The registry under several processes at once, and under a kill before each write in turn."""

import json
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing
from itertools import count

import pytest
from mlflow import MlflowClient

import capsight
from capsight.errors import CapsightError, TransientError
from capsight.release.champions import audit_trail
from capsight.tracking import locking
from registries import DIED, at_once, trained
from support import run_stages
from team_servers import postgresql

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("races")]
REGISTER, FORCED = "stage register", "promote --force --reason now models:/capsight/"


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The first has a checkpoint too. The second has its very bytes."""
    folder = tmp_path_factory.mktemp("races")
    first = trained(folder / "0", {"train.checkpoint_every": 3})
    found = [first, shutil.copytree(first, folder / "copy")]
    for seed in (1, 2, 3):
        found.append(
            trained(folder / str(seed), {"train": {"seed": seed, "checkpoint_every": None}}, first)
        )
    return found


@pytest.fixture
def registered(roots, tmp_path, monkeypatch):
    """Five versions in a store of this test's own, and a way back to any state of it."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/shared.db")
    for root in roots:
        run_stages(root, "register")
    return MlflowClient(uri), capsight.Workspace(roots[0])


def saved(client):
    with closing(sqlite3.connect(file := client.tracking_uri.removeprefix("sqlite:///"))) as live:
        live.backup(copy := sqlite3.connect(":memory:"))

    def restore():
        with closing(sqlite3.connect(file)) as live:
            copy.backup(live)

    return restore


def champion(client):
    return int(client.get_registered_model("capsight").aliases["champion"])


def actions(ws, number):
    return [entry["action"] for entry in ws.lineage(f"models:/capsight/{number}").audit]


def force(ws, *numbers):
    for number in numbers:
        ws.promote(f"models:/capsight/{number}", force_reason="now")


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_one_version_for_each_bundle_and_one_line_of_champions(
    roots, tmp_path, monkeypatch, database
):
    with ExitStack() as stack:
        uri = f"sqlite:///{tmp_path}/shared.db"
        uri = stack.enter_context(postgresql(tmp_path)) if database == "postgresql" else uri
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        assert at_once(*((root, REGISTER) for root in roots)) == [0] * 5
        client = MlflowClient(uri)
        versions = client.search_model_versions()
        assert len({version.tags["bundle_sha256"] for version in versions}) == len(versions) == 5
        experiment = client.get_experiment_by_name("capsight").experiment_id
        assert (
            len(client.search_runs([experiment])),
            len(client.search_logged_models([experiment])),
        ) == (4, 5)

        statuses = at_once(*((root, f"{FORCED}{n}") for n, root in enumerate(roots, 1)))
        tags = client.get_registered_model("capsight").tags
        line = json.loads(tags["champions"])
        assert sorted(line) == [str(n) for n, status in enumerate(statuses, 1) if status == 0]
        assert (int(line[-1]), 1 in statuses) == (champion(client), True)
        for version in client.search_model_versions():
            first, *later = audit_trail(version)
            if (number := str(version.version)) not in line:
                assert (first["action"], later) == ("overtaken", [])
                continue
            # Each winner was compared with the very champion that it replaced.
            before = [None, *(f"models:/capsight/{n}" for n in line)][line.index(number)]
            assert first.get("previous") == before
            assert [entry["action"] for entry in later] == ["replaced"] * (number != line[-1])
        assert not [tag for tag in tags if tag.startswith(("lock.", "announced."))]


def picture_of(client):
    runs, models = client.search_runs(["1"]), client.search_logged_models(["1"])
    return (
        [
            (v.version, v.description, v.tags)
            for v in client.search_model_versions(order_by=["version_number"])
        ],
        [
            (
                r.info.status,
                r.data.metrics,
                len(r.inputs.dataset_inputs),
                len(r.outputs.model_outputs),
            )
            for r in runs
        ],
        [
            len(client.get_metric_history(r.info.run_id, key))
            for r in runs
            for key in ("train/loss", "eval/captions/loss")
        ],
        sorted((str(model.status), len(model.metrics or ())) for model in models),
        client.get_registered_model("capsight").aliases,
    )


@pytest.mark.survival
def test_registering_survives_a_kill_before_each_write(roots, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/shared.db")
    client, root = MlflowClient(uri), roots[0]
    restore = saved(client)
    run_stages(root, "register")
    unbroken = picture_of(client)
    for write in count(1):
        restore()
        if at_once((root, REGISTER), dies_at=write) != [DIED]:
            break
        for version in client.search_model_versions():
            is_checkpoint = version.tags["step"] == "3"
            assert ("checkpoint" in version.tags, "recorded_outputs" in version.tags) == (
                is_checkpoint,
                True,
            )
            assert ("eval/captions/loss" in version.tags) != is_checkpoint
        run_stages(root, "register")
        assert picture_of(client) == unbroken, write
    assert write > 20


@pytest.mark.parametrize(
    ("command", "moved_to", "then"), [(f"{FORCED}5", 5, [4, 3, 2]), ("rollback", 3, [2])]
)
def test_the_champion_survives_a_kill_before_each_write(registered, command, moved_to, then):
    client, ws = registered
    force(ws, 2, 3, 4)
    restore, outcomes = saved(client), set()
    for write in count(1):
        restore()
        if at_once((ws.root, command), dies_at=write) != [DIED]:
            break
        outcomes.add(is_moved := champion(client) == moved_to)
        assert len(actions(ws, 4)) == 1 + is_moved, write
        assert len(actions(ws, moved_to)) == (moved_to == 3) * 2 + is_moved, write
        for expected in then if is_moved else [3, 2]:
            assert ws.rollback().model == f"models:/capsight/{expected}", write
        assert len(actions(ws, 4)) == 2 + 2 * (is_moved and moved_to == 5), write
    assert outcomes == {False, True}


@pytest.mark.parametrize("as_released", [False, True])
def test_rollback_after_a_move_in_the_ui_and_past_a_deleted_version(registered, as_released):
    client, ws = registered
    force(ws, 1, 3, 4)
    if as_released:
        client.delete_registered_model_tag("capsight", "champions")
        client.set_registered_model_tag("capsight", "earlier_champions", '["1", "3"]')
    client.set_registered_model_alias("capsight", "champion", 5)
    assert (ws.rollback().model, actions(ws, 5)) == (
        "models:/capsight/4",
        ["found as champion", "rolled back"],
    )
    client.delete_model_version("capsight", 3)
    assert ws.rollback().model == "models:/capsight/1"
    with pytest.raises(CapsightError, match="no earlier champion"):
        ws.rollback()

    # A version that the first release left without its tags is named, and then mended.
    whole = client.get_model_version("capsight", 1)
    client.update_model_version("capsight", 1, "")
    for key in whole.tags.keys() - {"bundle_sha256"}:
        client.delete_model_version_tag("capsight", 1, key)
    for use in (ws.lineage, ws.compare, ws.promote):
        with pytest.raises(CapsightError, match="was interrupted"):
            use("models:/capsight/1")
    run_stages(ws.root, "register")
    assert ws.lineage("models:/capsight/1").step == 3


def test_another_machines_lock_is_waited_for_until_its_heartbeat_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "SECONDS_TO_EXPIRE", 1.0)
    client = MlflowClient(f"sqlite:///{tmp_path}/shared.db")
    client.create_registered_model("a", {"lock.model.elsewhere": "4"})
    started = time.monotonic()
    with locking.registry_lock(client, "a") as check:
        assert time.monotonic() - started > 1
        (value,) = client.get_registered_model("a").tags
        client.delete_registered_model_tag("a", value)
        with pytest.raises(TransientError, match="expired"):
            check()
