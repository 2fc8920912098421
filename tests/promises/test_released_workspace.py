"""Each release, installed from git history, makes a workspace. Today's code takes it over."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

import capsight
from capsight.inference.bundle import Bundle
from capsight.tracking.address import sqlite_uri
from support import CHECKOUT, ODD_NAME, TINY, edit_params, install, set_flags, sh

pytestmark = pytest.mark.pipeline

RELEASES = [
    pytest.param(commit, marks=pytest.mark.xdist_group(commit)) for commit in ("8997c61", "579d862")
]
SETTINGS = {key: value for key, value in TINY.items() if not key.startswith(("promotion", "data"))}
SETTINGS |= {"model.head.dropout": 0.2, "evaluate.shapes.untrained": False}
# The first trial is paused after one step, and the second finishes.
SWEEP = """
metric: val/loss
variants:
  paused: {optimizer.lr: 0.004, runtime.time_limit_minutes: LIMIT}
  finished: {}
"""
OLD, NEW = "models:/capsight/1", "models:/capsight/2"
IMAGE = "data/scenes/captioned/val/000000.png"
OUTPUTS = """
import json, sys, capsight
model, image = capsight.load(sys.argv[1]), sys.argv[2]
print(json.dumps([*model.caption_with_scores(image)[0], model.embed(image)[0].tolist()]))
"""
# With capsight imported first, MLflow takes the installed code; else the version's own.
SERVED = """
import json, pathlib, sys, mlflow, pandas
model = mlflow.pyfunc.load_model(sys.argv[1])
row = model.predict(pandas.DataFrame({"image": [pathlib.Path(sys.argv[2]).read_bytes()]})).iloc[0]
print(json.dumps([row.caption, row.log_prob, row.embedding.tolist()]))
"""


def install_release(commit, folder):
    archive = folder / "release.tar"
    if subprocess.run(["git", "archive", "-o", archive, commit], cwd=CHECKOUT).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"git history lacks {commit}")
    shutil.unpack_archive(archive, folder / "source", filter="data")
    install(folder / "source", folder / "venv")
    return folder / "venv/bin"


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory):
    scripts = install_release(request.param, tmp_path_factory.mktemp("release"))
    root, unbroken = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("unbroken")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def released(*command, cwd=root, **options):
        return sh(scripts / command[0], *command[1:], cwd=cwd, env=path, **options).stdout

    assert released("python", "-c", "import capsight; print(capsight.__file__)").startswith(
        str(scripts.parent)
    )
    released("capsight", "init", *set_flags(SETTINGS))
    (root / "rates.yaml").write_text(SWEEP.replace("LIMIT", "1e-6"))
    sweep = json.loads(released("capsight", "sweep", "rates.yaml", "--json", succeeds=False))
    assert "step 1 is saved" in sweep["trials"][0]["error"]
    (root / "rates.yaml").write_text(SWEEP.replace("LIMIT", "null"))

    shutil.copytree(root, unbroken, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".capsight"))
    params = (unbroken / "params.yaml").read_text().replace("  lr: 0.008", "  lr: 0.004")
    (unbroken / "params.yaml").write_text(params)
    released("capsight", "stage", "pretrain", cwd=unbroken)
    store = MlflowClient(f"sqlite:///{root}/mlflow.db")
    return SimpleNamespace(
        root=root,
        outputs=json.loads(released("python", "-c", OUTPUTS, OLD, IMAGE)),
        unbroken=unbroken / "artifacts/model",
        store=store,
        tags=store.get_model_version("capsight", "1").tags,
    )


@pytest.fixture(scope="module")
def upgraded(old):
    """What today's commands said when they first met the workspace."""
    edit_params(old.root, {"data.test_split": False})  # The changelog's step, to keep the data.
    ran = sh("capsight", "run", "--json", cwd=old.root)
    status = json.loads(sh("dvc", "status", "--json", cwd=old.root).stdout)
    swept = sh("capsight", "sweep", "rates.yaml", "--json", cwd=old.root)
    trials = [
        f"models:/capsight/{trial['version']}" for trial in json.loads(swept.stdout)["trials"]
    ]
    said = []
    workspace = capsight.Workspace(old.root, report=said.append)
    promotions = [workspace.promote(model, force_reason="a test") for model in (OLD, trials[0])]
    rollback = workspace.rollback()
    return SimpleNamespace(
        workspace=workspace,
        ran=ran,
        status=status,
        swept=swept,
        trials=trials,
        promotions=promotions,
        rollback=rollback,
    )


def assert_same_weights(found, expected):
    torch.testing.assert_close(
        found.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0
    )


def test_the_first_run_trains_nothing_and_leaves_nothing_stale(upgraded):
    assert "step 2/" not in upgraded.ran.output
    assert json.loads(upgraded.ran.stdout)["version"] == 1
    assert upgraded.status == {"code": ["always changed"]}


def test_the_version_loads_and_is_served_with_the_same_outputs(old, upgraded, monkeypatch):
    monkeypatch.chdir(old.root)
    model = capsight.load(OLD)
    found = [[*model.caption_with_scores(IMAGE)[0], model.embed(IMAGE)[0].tolist()]]
    for program in (SERVED, f"import capsight{SERVED}"):
        found.append(json.loads(sh(sys.executable, "-c", program, OLD, IMAGE, cwd=old.root).stdout))
    for caption, log_prob, embedding in found:
        assert [caption, pytest.approx(log_prob, abs=1e-4)] == old.outputs[:2]
        np.testing.assert_allclose(embedding, old.outputs[2], atol=1e-5)


def test_the_sweep_keeps_its_finished_trial_and_resumes_the_other_to_the_same_weights(
    old, upgraded
):
    assert upgraded.trials == [NEW, OLD]
    assert "Resuming from step 1," in upgraded.swept.stderr
    assert upgraded.swept.stderr.count("step 6/6  loss") == 1
    assert_same_weights(upgraded.workspace.open_bundle(NEW), Bundle.load(old.unbroken))


def test_old_scores_compare_with_new_ones(old, upgraded):
    compared = upgraded.workspace.compare(OLD, NEW)
    assert (compared.parameters, compared.warnings) == ({"optimizer.lr": ["0.008", "0.004"]}, [])
    first, second = upgraded.promotions
    assert "reproduces its recorded outputs" in first.gates[0]["finding"]
    assert [(found["task"], found["against"]) for found in second.verdicts] == [
        (task, f"the champion, {OLD}") for task in ("captions", "shapes")
    ]
    assert upgraded.rollback.model == OLD
    scores = upgraded.workspace.evaluate(OLD)[OLD]
    for task, metric in (("captions", "loss"), ("captions", "cider_d"), ("shapes", "top1")):
        recorded = float(old.tags[f"eval/{task}/{metric}"])
        assert scores[task][metric] == pytest.approx(recorded, rel=1e-4)
    assert upgraded.workspace.lineage(OLD).parameters["optimizer.lr"] == "0.008"


def test_moved_copied_and_cloned_it_keeps_its_runs_versions_and_aliases(
    old, upgraded, tmp_path, request
):
    aliases = old.store.get_registered_model("capsight").aliases
    runs = [run["run_id"] for run in upgraded.workspace.compare().runs]
    moved, copy, clone = (tmp_path / name for name in (ODD_NAME, "copy", "clone"))
    shutil.copytree(old.root, moved)
    request.addfinalizer(partial(old.root.rename(tmp_path / "aside").rename, old.root))
    assert capsight.Workspace(moved).lineage(OLD).repository == str(moved)
    shutil.copytree(moved, copy)
    sh("git", "clone", "-q", moved, clone, cwd=tmp_path)
    image = (moved / IMAGE).read_bytes()
    for root in (clone, moved, copy):
        workspace = capsight.Workspace(root)
        assert workspace.load("models:/capsight@champion").caption(image) == old.outputs[:1]
        assert [run["run_id"] for run in workspace.compare(out=tmp_path / "a.html").runs] == runs
        assert (
            MlflowClient(sqlite_uri(root / "mlflow.db")).get_registered_model("capsight").aliases
            == aliases
        )
        if root != copy:
            shutil.rmtree(root / "mlruns")  # The next must not lean on this one's files.
    said = []
    assert capsight.Workspace(copy, report=said.append).run().version == 1
    assert [line for line in said if "Running stage" in line] == ["Running stage 'register':"]
