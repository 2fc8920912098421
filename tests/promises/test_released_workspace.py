"""The release, installed from git history, makes a workspace. Today's code takes it over.

The tests go on from one another.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mlflow import MlflowClient

import capsight
from capsight.cli.main import main
from capsight.tracking.address import sqlite_uri
from support import CHECKOUT, ODD_NAME, TINY, install, serving_folder, set_flags, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("released")]

RELEASE = "8997c61"
SETTINGS = {key: value for key, value in TINY.items() if not key.startswith("promotion")}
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


def install_the_release(folder):
    archive = folder / "release.tar"
    if subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=CHECKOUT).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"git history lacks {RELEASE}")
    shutil.unpack_archive(archive, folder / "source", filter="data")
    install(folder / "source", folder / "venv")
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    scripts = install_the_release(tmp_path_factory.mktemp("release"))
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
    return SimpleNamespace(
        root=root,
        outputs=json.loads(released("python", "-c", OUTPUTS, OLD, IMAGE)),
        unbroken=unbroken / "artifacts/model",
        files={name: (root / name).read_bytes() for name in ("params.yaml",)},
        store=MlflowClient(f"sqlite:///{root}/mlflow.db"),
    )


@pytest.fixture
def call(old, capsys, monkeypatch):
    monkeypatch.chdir(old.root)

    def run(command, *arguments):
        status = main([command, *map(str, arguments), "--json"])
        out, run.said = capsys.readouterr()
        assert status == 0, out + run.said
        return json.loads(out)

    return run


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_nothing_is_stale(old):
    done = sh("capsight", "run", "--json", cwd=old.root)
    assert "Running stage" not in done.output
    assert json.loads(done.stdout)["version"] == 1
    # Its dvc.yaml has gained the stage `code`, and DVC agrees.
    status = json.loads(sh("dvc", "status", "--json", cwd=old.root).stdout)
    assert status == {"code": ["always changed"]}


def test_the_version_loads_and_is_served_with_the_same_outputs(old, monkeypatch):
    monkeypatch.chdir(old.root)
    model = capsight.load(OLD)
    found = [[*model.caption_with_scores(IMAGE)[0], model.embed(IMAGE)[0].tolist()]]
    for program in (SERVED, f"import capsight{SERVED}"):
        found.append(json.loads(sh(sys.executable, "-c", program, OLD, IMAGE, cwd=old.root).stdout))
    for caption, log_prob, embedding in found:
        assert [caption, pytest.approx(log_prob, abs=1e-4)] == old.outputs[:2]
        np.testing.assert_allclose(embedding, old.outputs[2], atol=1e-5)


def test_the_sweep_skips_its_finished_trial_and_resumes_the_other_to_the_same_bytes(old):
    done = sh("capsight", "sweep", "rates.yaml", "--json", cwd=old.root)
    trials = json.loads(done.stdout)["trials"]
    assert [(trial["version"], trial.get("skipped")) for trial in trials] == [(2, None), (1, True)]
    assert "Resuming from step 1," in done.stderr
    assert files_of(old.root / "artifacts/model") == files_of(old.unbroken)
    assert old.files == {name: (old.root / name).read_bytes() for name in old.files}
    # The sweep's own, and one for each trial: the paused trial went on in its run.
    assert len(old.store.search_runs(["1"])) == 3


def test_old_scores_compare_with_new_ones(old, call):
    compared = call("compare", OLD, NEW)
    assert (compared["parameters"], compared["warnings"]) == (
        {"optimizer.lr": ["0.008", "0.004"]},
        [],
    )
    tags = [old.store.get_model_version("capsight", number).tags for number in "12"]
    for task in ("captions", "shapes"):
        assert tags[0][f"scored_on.{task}"] == tags[1][f"scored_on.{task}"]
    gates = call("promote", OLD, "--force", "--reason", "six steps")["gates"]
    assert "reproduces its recorded outputs" in gates[0]["finding"]
    gates = call("promote", NEW, "--force", "--reason", "to go back")["gates"]
    assert ["the champion's" in gate["finding"] for gate in gates] == [False, True, True]
    assert "Evaluating" not in call.said
    assert call("rollback")["model"] == OLD
    scores = call("evaluate", OLD)[OLD]
    for task, metric in (("captions", "loss"), ("captions", "cider_d"), ("shapes", "top1")):
        recorded = float(tags[0][f"eval/{task}/{metric}"])
        assert scores[task][metric] == pytest.approx(recorded, rel=1e-4)


def test_every_other_command_gives_its_released_json_keys(old, call, tmp_path):
    assert call("lineage", OLD)["parameters"]["optimizer.lr"] == "0.008"
    assert call("inspect", "data/scenes/captioned")["images"] == 58
    assert call("doctor")["estimate"]["steps"] == 6
    assert call("caption", OLD, IMAGE, "--attention", tmp_path)[0]["caption"] == old.outputs[0]
    assert call("embed", OLD, IMAGE, "--out", tmp_path / "a.npy")["shape"] == [1, 64]

    import torch
    import torchvision

    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "in.pth")
    imported = call("import", tmp_path / "in.pth", "--out", tmp_path / "bundle")
    assert imported["backbone"] == "squeezenet1_1"
    flags = ("--format", "torchvision", "--out", tmp_path / "out.pth")
    assert call("export", imported["out"], *flags)["files"] == [str(tmp_path / "out.pth")]

    archive = tmp_path / "cifar-10-binary.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(IMAGE, "cifar-10-batches-bin/a.png")
    (tmp_path / "sums").write_text(
        f"{hashlib.md5(archive.read_bytes()).hexdigest()} {archive.name}"
    )
    with serving_folder(tmp_path) as url:
        flags = ("--mirror", url, "--checksums", tmp_path / "sums", "--out", tmp_path / "fetched")
        assert os.listdir(call("download", "cifar10", *flags)["path"]) == ["a.png"]


def test_moved_copied_and_cloned_it_keeps_its_runs_versions_and_aliases(old, tmp_path):
    aliases = old.store.get_registered_model("capsight").aliases
    runs = [run["run_id"] for run in capsight.Workspace(old.root).compare().runs]
    moved, copy, clone = (tmp_path / name for name in (ODD_NAME, "copy", "clone"))
    old.root.rename(moved)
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
