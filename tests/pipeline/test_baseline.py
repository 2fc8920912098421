"""A supervised baseline, through the same stages, tracking and registry."""

import json
import shutil

import pytest
from mlflow import MlflowClient

from capsight.cli.main import main
from capsight.config.documents import apply_overrides, dump_yaml, read_document
from support import FIXTURES, set_flags, sh

pytestmark = pytest.mark.pipeline


def test_sequence_files_to_a_registered_model_and_a_new_task_reruns_nothing_else(
    corpus, tmp_path, monkeypatch, capsys
):
    for split in ("train", "val"):
        shutil.copytree(FIXTURES / "hadoop", tmp_path / "data" / split)
    checks = {"every": 1, "keep_best": {"metric": "val/loss", "better": "lower"}}
    settings = {
        "model.backbone.depth": 8,
        "train": {"epochs": 1, "batch_size": 8, "checks": checks},
    }
    root = tmp_path / "model"
    sh(
        "capsight",
        "init",
        root,
        "--preset",
        "resnet20",
        "--data",
        "data",
        *set_flags(settings),
        cwd=tmp_path,
    )
    sh("dvc", "repro", cwd=root)

    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    run = client.get_run(client.get_model_version_by_alias("capsight", "candidate").run_id)
    losses = {m.step: m.value for m in client.get_metric_history(run.info.run_id, "val/loss")}
    assert list(losses) == list(range(1, int(run.data.params["train.steps"]) + 1))
    assert int(run.data.tags["best_step"]) == min(losses, key=losses.get)
    assert run.data.metrics["eval/test/top1_low"] <= run.data.metrics["eval/test/top1"]
    files = {
        f.path
        for name in ("eval/test", "data")
        for f in client.list_artifacts(run.info.run_id, name)
    }
    assert {"eval/test/confusion.png", "data/report.html"} < files

    params = read_document(root / "params.yaml")
    apply_overrides(
        params, {"evaluate.near": {"kind": "knn", "data": str(corpus.folder / "labelled")}}
    )
    (root / "params.yaml").write_text(dump_yaml(params))
    assert set(json.loads(sh("dvc", "status", "--json", cwd=root).stdout)) == {
        "code",
        "evaluate@near",
        "register",
    }
    monkeypatch.chdir(root / "artifacts")
    address = "models:/capsight@candidate"
    assert main(["evaluate", address, "--set", "evaluate.test.split=val", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)[address]
    assert results["test"]["loss"] == pytest.approx(min(losses.values()), rel=1e-4)
    assert results["near"]["top5"] == 1
