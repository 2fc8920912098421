"""The other objectives through every stage, and fine-tuning."""

import csv
import json
import shutil

import pytest
from mlflow import MlflowClient

import capsight
from capsight.config.loading import config_from_presets
from capsight.config.params_writer import render_params
from support import TINY, run_stages, set_flags, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("objectives")]
SHORT = TINY | {
    "generate.scenes.train_images": 200,
    "train.steps": 60,
    "train.batch_size": 16,
    "runtime.validate_every": 5,
    "runtime.log_every": 20,
}


def validation_losses(root):
    with (root / "artifacts/training/val.csv").open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("objectives")
    sh("capsight", "init", cwd=root)
    use(root, "captioning")
    run_stages(root, "generate")
    return root


def use(root, objective):
    config = config_from_presets(["scenes", objective], SHORT)
    captions_only = {"evaluate": {"captions": config.evaluate["captions"]}}
    (root / "params.yaml").write_text(render_params(config.model_copy(update=captions_only)))


@pytest.mark.parametrize(
    "objective", ["masked_lm", "token_classification", "multilabel_classification", "captioning"]
)
def test_each_objective_lowers_its_validation_loss_and_is_registered(root, objective, monkeypatch):
    use(root, objective)
    shutil.rmtree(root / "artifacts", ignore_errors=True)
    run_stages(
        root, "prepare", "vocabulary", "tokenize", "pretrain", "evaluate captions", "register"
    )
    losses = validation_losses(root)
    assert losses[-1] < 0.95 * losses[0]
    metrics = json.loads((root / "artifacts/evaluation/captions.json").read_text())
    assert metrics["loss"] == pytest.approx(losses[-1], rel=1e-4)
    assert ("cider_d" in metrics) == (objective == "captioning")

    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    run = client.get_run(client.get_model_version_by_alias("capsight", "candidate").run_id)
    assert run.data.params["model.objective"] == objective
    monkeypatch.chdir(root)
    image = root / "data/scenes/captioned/val/000000.png"
    assert capsight.load("models:/capsight@candidate").embed(image).shape == (1, 64)


def test_a_bundle_starts_a_run_on_other_captions(root, corpus, tmp_path):
    use(root, "captioning")
    run_stages(root, "prepare", "vocabulary", "tokenize", "pretrain")
    start, tuned = shutil.copytree(root / "artifacts/model", tmp_path / "start"), tmp_path / "tuned"
    settings = {"train.steps": 2, "runtime.validate_every": 1, "images.min_crop_area": 0.9}
    flags = ("--data", corpus.folder / "captioned", "--start-from", start, *set_flags(settings))
    sh("capsight", "init", tuned, *flags, cwd=tmp_path)
    sh("dvc", "repro", "pretrain", cwd=tuned)
    # The first update has rate 0, so this is the earlier model's loss, on ten other scenes.
    # An untrained model's is eight times as high.
    assert validation_losses(tuned)[0] == pytest.approx(validation_losses(root)[-1], rel=0.25)
    tokenizers = [folder / "tokenizer.model" for folder in (start, tuned / "artifacts/model")]
    assert tokenizers[0].read_bytes() == tokenizers[1].read_bytes()

    (start / "bundle.json").write_text((start / "bundle.json").read_text() + "\n")
    changed = sh("capsight", "stage", "vocabulary", cwd=tuned, succeeds=False)
    assert "start_from.sha256 is not the digest" in changed.stderr
