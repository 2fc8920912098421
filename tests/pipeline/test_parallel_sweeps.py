"""Trials side by side, and searches that stop the hopeless ones."""

import json
import signal

import pytest
from mlflow import MlflowClient

import capsight
from capsight.utils.files import folder_digest
from running import are_gone, running, until
from support import TINY, edit_params, run_stages, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("sweeps")]

SEARCH = """
metric: val/loss
search:
  trials: 4
  seed: 7
  pruner: {startup_trials: 1}
  space: {optimizer.lr: [0.008, 0.007, 0.00001], optimizer.weight_decay: {low: 0.01, high: 0.1}}
"""


@pytest.fixture(scope="module")
def ws(tmp_path_factory):
    settings = TINY | {"evaluate.shapes": None, "train.steps": 9}
    return capsight.Workspace.create(tmp_path_factory.mktemp("sweeps"), overrides=settings)


def store(ws):
    return MlflowClient(f"sqlite:///{ws.root}/mlflow.db")


@pytest.mark.slow
def test_a_search_runs_two_at_a_time_prunes_and_moves_the_candidate_last(ws, tmp_path):
    (ws.root / "rates.yaml").write_text(SEARCH)
    unset = ("env", "--unset=OMP_NUM_THREADS", "CAPSIGHT_CORES=2")
    with running(*unset, "capsight", "sweep", "rates.yaml", "--jobs", "2", cwd=ws.root) as sweep:
        until(lambda: sweep.said.count("Registered as") == 2 or sweep.process.poll() is not None)
        assert store(ws).get_registered_model("capsight").aliases == {}
        sweep.ends(0)
    assert sweep.said.count("Running stage 'prepare'") == 1

    again = ws.sweep("rates.yaml", jobs=2)
    assert all(trial["skipped"] for trial in again.trials)
    assert ["lr=1e-05" in trial["name"] for trial in again.trials] == [False, False, True, False]
    assert ["pruned" in trial for trial in again.trials[:3]] == [False, False, True]
    assert ("at step 3" in again.trials[2]["pruned"], "pruned" in again.table, again.failed) == (
        True,
        True,
        [],
    )
    best = store(ws).get_model_version_by_alias("capsight", "candidate")
    assert (f"models:/capsight/{best.version}", best.tags["hardware"].split(", ")[1]) == (
        again.best,
        "1 threads",
    )

    # The same trial alone, and with no cache.
    used = store(ws).get_run(best.run_id).data.params
    alone = capsight.Workspace.create(tmp_path, config=ws.root / "params.yaml").root
    edit_params(
        alone, {key: float(used[key]) for key in ("optimizer.lr", "optimizer.weight_decay")}
    )
    run_stages(alone, "generate", "prepare", "vocabulary", "tokenize", "pretrain")
    assert folder_digest(alone / "artifacts/model") == best.tags["bundle_sha256"]


@pytest.mark.survival
def test_sigterm_stops_all_trials_at_a_checkpoint_and_starts_no_other(tmp_path):
    ws = capsight.Workspace.create(tmp_path, overrides=TINY | {"evaluate.shapes": None})
    (ws.root / "long.yaml").write_text("set: {train.steps: 100000}\nseeds: [1, 2, 3]")
    with running("capsight", "sweep", "long.yaml", "--jobs", "2", cwd=ws.root) as sweep:
        until(lambda: sweep.said.count("step 4/") == 2 or sweep.process.poll() is not None)
        assert [run.status for run in ws.runs()] == ["running"] * 2
        with pytest.raises(capsight.CapsightError, match="is running"):
            ws.remove_run(ws.runs()[0].name)
        family = sweep.family()
        sweep.process.send_signal(signal.SIGTERM)
        sweep.ends(130)
    until(lambda: are_gone(family), 60)
    listed = json.loads(sh("capsight", "runs", "--json", cwd=ws.root).stdout)
    assert [item["status"] for item in listed] == ["stopped"] * 2
    assert len({path.parent for path in ws.root.glob(".capsight/runs/*/checkpoints/step-*")}) == 2
    ws.remove_run(listed[0]["name"])
    assert len(list(ws.root.glob(".capsight/runs/*"))) == 1
