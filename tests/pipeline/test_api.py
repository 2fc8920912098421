"""`capsight.Workspace`, from another folder and inside a user's own MLflow run."""

import json
import sys

import pytest

from support import ODD_NAME, TINY, sh

pytestmark = pytest.mark.pipeline

PROGRAM = """
import ctypes, json, os, shutil, signal, sys
from pathlib import Path
import capsight

def process():
    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGCHLD)]
    return dict(os.environ), os.getcwd(), handlers

told, library = [], ctypes.CDLL
ctypes.CDLL = lambda name, *rest, **more: told.append(name) or library(name, *rest, **more)
before, folder, said = process(), Path(sys.argv[1]), []
ws = capsight.Workspace.create(folder, overrides=json.loads(sys.argv[2]), report=said.append)
params = (ws.root / "params.yaml").read_bytes()
first = ws.run(overrides={"train.steps": 2})
assert (ws.promote().decision, first.version, first.model) == ("promoted", 1, "models:/capsight/1")
assert any("step 2/2" in line for line in said)
assert process() == before, process()[0].items() ^ before[0].items()
assert os.listdir() == []

import mlflow, torch
from mlflow.telemetry.client import get_telemetry_client
assert get_telemetry_client() is None

with mlflow.start_run() as mine:
    before, random = process(), torch.get_rng_state()
    second = ws.run({"train.steps": 30}, tags={"who": "me"})
    tuning = {"kind": "finetune", "data": "data/scenes/labelled", "epochs": 1, "batch_size": 8}
    told.clear()
    scores = ws.evaluate(second.model, overrides={"evaluate.tuned": tuning})[second.model]
    assert None not in told, "the allocator was changed"
    assert abs(scores["captions"]["loss"] - second.evaluate["captions"]["loss"]) < 1e-4
    assert 0 <= scores["tuned"]["top1"] <= 1
    assert ws.compare().parameters == {"train.steps": ["2", "30"]}
    promoted = ws.promote(second.model)
    assert (promoted.decision, promoted.previous) == ("promoted", first.model), promoted.gates
    assert ws.promote(first.model).refused
    assert ws.rollback().model == first.model
    assert ws.lineage(second.model).parameters["train.steps"] == "30"
    images = ws.root / "data/scenes/captioned/val"
    features = capsight.load(second.model).embed(images)
    assert (features == capsight.load(ws.root / "artifacts/model").embed(images)).all()

    # A second workspace has a registry of its own, where the same bundle is the first version.
    copy = shutil.copytree(ws.root, folder.with_name("other"), ignore=shutil.ignore_patterns("ml*"))
    other = capsight.Workspace(copy)
    again = other.run({"train.steps": 30})
    assert (again.version, again.store) == (1, f"sqlite:///{copy}/mlflow.db")
    assert [len(own.compare().runs) for own in (ws, other)] == [2, 1]
    assert (capsight.load(again.model).embed(images) == features).all()

    try:
        sys.exit(ws.promote(again.model))
    except capsight.CapsightError as error:
        assert "Use that workspace" in str(error)

    assert (process(), mlflow.active_run().info.run_id) == (before, mine.info.run_id)
    assert torch.equal(torch.get_rng_state(), random)
assert (ws.root / "params.yaml").read_bytes() == params
assert len(mlflow.search_runs()) == 1
"""


def test_every_call_works_from_elsewhere_and_leaves_the_process_as_it_was(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    # With any of these set, MLflow turns its telemetry off by itself.
    unset = ("DO_NOT_TRACK", "MLFLOW_DISABLE_TELEMETRY", "CI", "PYTEST_CURRENT_TEST")
    python = ("env", *(f"--unset={name}" for name in unset), sys.executable, "-c", PROGRAM)
    gates = {"eval/captions/cider_d": {"tolerance": 0}}  # Ten images can show nothing.
    settings = json.dumps(TINY | {"evaluate.shapes": None, "promotion.gates": gates})
    sh(*python, tmp_path / ODD_NAME, settings, cwd=tmp_path / "elsewhere")
    assert {path.name for path in tmp_path.iterdir()} == {"elsewhere", ODD_NAME, "other"}
