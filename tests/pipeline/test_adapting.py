"""From published weights to a promoted and served model, with tiny towers."""

import base64
import json
import re
import shutil
import sys

import numpy as np
import pytest
from mlflow import MlflowClient

import capsight
from capsight.config.documents import apply_overrides, dump_yaml, read_document
from capsight.config.loading import load_config
from capsight.utils.files import folder_digest
from support import run_stages, sh
from tiny_models import settings

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("adapting")]
SERVE = """
import json, sys
import mlflow
from mlflow.pyfunc import scoring_server
from starlette.testclient import TestClient

client = TestClient(scoring_server.init(mlflow.pyfunc.load_model(sys.argv[1])))
answers = [client.post("/invocations", json=own) for own in json.loads(sys.argv[2])]
said = [a.json()["predictions"] if a.is_success else [a.status_code, a.text] for a in answers]
print(json.dumps(said))
"""


@pytest.fixture(scope="module")
def made(hub, corpus, tmp_path_factory):
    """The workspace, and what `capsight run` printed."""
    root, labelled = tmp_path_factory.mktemp("adapting") / "workspace", corpus.folder / "labelled"
    found = settings(hub, "siglip") | {"train.steps": 60, "optimizer.lr": 0.02}
    del found["images.resolution"], found["model.backbone.folder"]
    found["model.backbone.name"] = str(shutil.copytree(hub / "siglip", root.with_name("siglip")))
    found["evaluate.general"] = {
        "kind": "zero_shot",
        "data": str(labelled),
        "general_knowledge": True,
        "max_forgetting": 0.5,
    }
    found["promotion.beat_baseline"] = False  # Its towers are random.
    # Ten images can show nothing, so this gate compares the scores themselves.
    found["promotion.gates"] = {"eval/retrieval/mean_recall": {"tolerance": 0}}
    found["data.test_split"] = False
    capsight.Workspace.create(
        root, data=corpus.folder / "captioned", presets="search", probe=labelled, overrides=found
    )
    return root, sh("capsight", "run", cwd=root).stdout


@pytest.fixture
def workspace(made):
    before = (made[0] / "params.yaml").read_bytes()
    yield capsight.Workspace(made[0])
    (made[0] / "params.yaml").write_bytes(before)


def edit(root, changes):
    document = read_document(root / "params.yaml")
    apply_overrides(document, changes)
    (root / "params.yaml").write_text(dump_yaml(document))


def scores(root, task):
    return json.loads((root / f"artifacts/evaluation/{task}.json").read_text())


def test_the_start_is_pinned_scored_and_shown_everywhere(made, workspace, hub):
    root, printed = made
    config, digest = load_config(root / "params.yaml"), folder_digest(hub / "siglip")
    assert (config.model.backbone.sha256, config.images.resolution) == (digest, 32)
    assert workspace.lineage("models:/capsight/1").started_from["backbone"].endswith(digest)

    found = scores(root, "retrieval")
    assert found["mean_recall"] > found["mean_recall_start"] > found["mean_recall_low_start"]
    assert scores(root, "probe")["top1"] == scores(root, "probe")["top1_start"]
    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    version = client.get_model_version("capsight", "1")
    logged = client.get_run(version.run_id).data.metrics
    assert logged["eval/retrieval/mean_recall_start"] == found["mean_recall_start"]
    for text in (printed, version.description):
        assert f"; the starting model {found['mean_recall_start']:.1%} (" in text
    assert "backbone started from: hf/siglip" in version.description
    assert printed.count("finds its image at rank") == 3
    sh("dvc", "plots", "show", cwd=root)


def test_promotion_refuses_what_is_worse_than_its_start_or_has_forgotten(workspace):
    client = MlflowClient(f"sqlite:///{workspace.root}/mlflow.db")
    recorded = client.get_model_version("capsight", "1").tags

    def failed(**worse):
        for task, metric in (("retrieval", "mean_recall"), ("general", "top1")):
            key = f"eval/{task}/{metric}"
            value = (
                float(recorded[f"{key}_start"]) - worse[task] if task in worse else recorded[key]
            )
            client.set_model_version_tag("capsight", "1", key, value)
        return [
            gate["gate"]
            for gate in workspace.promote("models:/capsight/1", dry_run=True).gates
            if not gate["passed"]
        ]

    assert failed(retrieval=0.001) == ["eval/retrieval/mean_recall_start"]
    assert (failed(general=0.49), failed(general=0.51)) == ([], ["eval/general/top1_start"])
    edit(workspace.root, {"promotion.gates": {}})
    assert failed() == ["eval/retrieval/mean_recall_start_paired"]
    edit(workspace.root, {"promotion.regression": None})
    assert failed(retrieval=0.1, general=0.6) == ["eval/general/top1_start"]
    assert failed() == []


def test_a_start_that_cannot_be_scored_on_a_changed_task_refuses_promotion(workspace):
    edit(workspace.root, {"evaluate.general.templates": ["a {}"]})
    folder = workspace.root.with_name("siglip")
    away = folder.rename(folder.with_name("away"))
    try:
        assert "starting model cannot be scored" in str(
            workspace.promote("models:/capsight/1", dry_run=True).gates
        )
    finally:
        away.rename(folder)
    assert not workspace.promote("models:/capsight/1", dry_run=True).refused


def test_the_served_model_embeds_compares_and_classifies(workspace, corpus, tmp_path):
    paths, texts = corpus.val_images()[:2], ["a red circle", "a cross"]
    images = [base64.b64encode(path.read_bytes()).decode() for path in paths]
    requests = [
        {"dataframe_records": [{"text": text} for text in texts]},
        {
            "dataframe_split": {
                "columns": ["image", "text"],
                "data": list(zip(images, texts, strict=True)),
            }
        },
        {"dataframe_records": [{"image": image} for image in images], "params": {"labels": texts}},
        {"dataframe_records": [{"text": " "}]},
    ]
    elsewhere = {"MLFLOW_TRACKING_URI": f"sqlite:///{workspace.root}/mlflow.db"}
    done = sh(
        sys.executable,
        "-c",
        SERVE,
        "models:/capsight/1",
        json.dumps(requests),
        cwd=tmp_path,
        env=elsewhere,
    )
    (embedded, paired, labelled, refused), local = (
        json.loads(done.stdout),
        workspace.load("models:/capsight/1"),
    )
    np.testing.assert_allclose(
        [item["text_embedding"] for item in embedded], local.embed_text(texts), atol=1e-6
    )
    np.testing.assert_allclose(
        [item["similarity"] for item in paired],
        local.similarity(paths, texts).diagonal(),
        atol=1e-6,
    )
    expected = [
        (label, pytest.approx(value, abs=1e-5))
        for label, value in local.classify_with_scores(paths, texts)
    ]
    assert [(item["label"], item["scores"]) for item in labelled] == expected
    assert (refused[0], "text 1 is empty" in refused[1]) == (400, True)


def test_a_run_from_an_earlier_version_is_set_beside_that_version(made, corpus, tmp_path):
    result = {"train.steps": 2, "train.batch_size": 8, "model.backbone.lora_rank": 2}
    start = made[0] / "artifacts/model"
    capsight.Workspace.create(
        tmp_path,
        data=corpus.folder / "captioned",
        presets="search",
        start_from=start,
        overrides=result,
    )
    run_stages(tmp_path, "prepare", "vocabulary", "tokenize", "pretrain", "evaluate retrieval")
    found = scores(tmp_path, "retrieval")
    assert (
        found["mean_recall"]
        >= found["mean_recall_start"]
        == scores(made[0], "retrieval")["mean_recall"]
    )


def test_doctor_counts_the_feature_pass_and_gives_a_range(workspace):
    found = workspace.doctor()
    details, needs = {check["name"]: check["detail"] for check in found.checks}, found.estimate
    assert (found.failed, details["weights"].endswith("downloaded already")) == ([], True)
    assert 0 < needs["feature_seconds"] < needs["seconds"]
    assert needs["least_seconds"] < needs["seconds"] < needs["most_seconds"]
    assert needs["cache_bytes"] >= (48 + 10) * 2 * 16 * 4
    assert "fills" in details["features"]


def test_a_missing_download_is_told_by_init_doctor_and_the_run(corpus, tmp_path):
    offline, root = (
        {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"},
        tmp_path / "workspace",
    )
    flags = ("--preset", "caption", "--data", corpus.folder / "captioned")
    said = [sh("capsight", "init", root, *flags, cwd=tmp_path, env=offline).output]
    run_stages(root, "prepare", "vocabulary", "tokenize")
    for command in (["doctor"], ["stage", "pretrain"]):
        said.append(sh("capsight", *command, cwd=root, env=offline, succeeds=False).output)
    for text in said:
        assert "the weights of facebook/dinov2-small could not be fetched" in text
        assert "set model.backbone.folder" in text


def test_init_without_a_preset_uses_the_one_that_it_recommends(corpus, tmp_path, monkeypatch):
    def created(name, **options):
        said, data = [], corpus.folder / "captioned"
        capsight.Workspace.create(tmp_path / name, data=data, report=said.append, **options)
        return load_config(tmp_path / name / "params.yaml").model, "".join(said)

    model, said = created("few")
    assert (model.backbone.name, model.backbone.pretrained) == (
        "google/siglip2-base-patch16-224",
        True,
    )
    assert re.search(r"With 4\d training images, it uses the preset search", said)
    assert not created("named", overrides={"model.backbone.name": "resnet34"})[
        0
    ].backbone.pretrained
    monkeypatch.setattr("capsight.api.published_settings._ENOUGH_FROM_SCRATCH", 40)
    model, said = created("many")
    assert (model.backbone.pretrained, "uses the preset small" in said) == (False, True)
