"""What each released format version stored still opens, and means the same."""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import capsight
from capsight.api.session import Session
from capsight.config.loading import config_from_presets, load_config
from capsight.config.metrics import starting_metrics
from capsight.config.sections.tasks import AugmentedLinearTask, KeepBestConfig
from capsight.data.records import RECORDS, read_records
from capsight.data.shards import Shards, read_groups
from capsight.evaluation import scoring
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.factory import build_task
from capsight.evaluation.scoring import SAMPLES, ImageScores
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import agrees, golden_outputs
from capsight.prediction.drift import load_reference
from capsight.reporting.audits import AUDIT, audit_lines
from capsight.tracking.record import TrainingRecord
from capsight.tracking.training_images import TrainingImages
from capsight.utils.files import read_json, read_versioned
from support import FIXTURES, context, evaluated, validation_loss

TOWERS = FIXTURES / "formats_with_towers/4"


@pytest.mark.parametrize("folder", sorted((FIXTURES / "formats").iterdir()), ids=lambda p: p.name)
def test_stored_files_open_whole(folder):
    expected = json.loads((folder / "expected.json").read_text())
    model, validation = (
        capsight.load(folder / "bundle", device="cpu"),
        Shards(folder / "prepared", "val"),
    )
    ((text, log_prob),) = model.caption_with_scores(validation.image(0))
    assert (text, log_prob) == (expected["caption"], pytest.approx(expected["log_prob"], abs=1e-3))
    assert model.embed(validation.image(0))[0, :4] == pytest.approx(expected["embedding"], abs=1e-4)

    bundle = Bundle.load(folder / "bundle")
    assert len(bundle.optimizer_state or {}) == expected.get("optimizer_tensors", 0)
    loss = pytest.approx(expected["val_loss"], rel=1e-4)
    assert validation_loss(bundle, folder / "prepared") == loss
    assert TrainingRecord.load(folder / "training").curves["val"][-1]["loss"] == loss

    captions, tokens = Shards(folder / "prepared", "train"), Shards(folder / "tokens", "train")
    for row in range(len(captions)):
        decoded = [bundle.tokenizer.decode(ids) for ids in tokens.value(row, "tokens")]
        assert decoded == captions.value(row, "captions")


@pytest.mark.parametrize("folder", sorted((FIXTURES / "formats").iterdir()), ids=lambda p: p.name)
def test_stored_files_take_todays_tasks(folder, tmp_path):
    bundle, data = Bundle.load(folder / "bundle"), folder / "prepared"
    loss = json.loads((folder / "expected.json").read_text())["val_loss"]
    assert evaluated(bundle, {"kind": "captions", "data": data}, tmp_path)["loss"] == pytest.approx(
        loss, rel=1e-4
    )
    recalls = evaluated(bundle, {"kind": "retrieval", "data": data}, tmp_path)
    # As the release scores them.
    released = {"1": (0.0, 0.5), "2": (1.0, 0.75)}[folder.name]
    assert (recalls["image_to_text_r1"], recalls["text_to_image_r1"]) == released


def test_the_first_releases_params_mean_what_they_did():
    assert load_config(FIXTURES / "first_params.yaml") == config_from_presets(["scenes"])


def test_a_bundle_with_published_towers_opens_whole():
    folder = FIXTURES / "formats_with_towers/4"
    bundle, expected = Bundle.load(folder / "bundle"), read_json(folder / "expected.json")
    assert agrees(golden_outputs(bundle), expected["golden_outputs"])
    image, model = (
        Shards(FIXTURES / "formats/2/prepared", "val").image(0),
        capsight.load(folder / "bundle", device="cpu"),
    )
    assert model.similarity(image, expected["texts"])[0] == pytest.approx(
        expected["similarity"], abs=1e-4
    )
    assert (model.caption(image), list(bundle.origins)) == (
        expected["caption"],
        ["backbone", "text_tower"],
    )


def test_deep_images_and_their_model_open_whole():
    folder = FIXTURES / "formats_with_pixel_range"
    expected, val = read_json(folder / "expected.json"), Shards(folder / "2/prepared", "val")
    assert list(val.image(0).getpixel((9, 9))) == expected["pixel"]
    embedding = capsight.load(folder / "5/bundle", device="cpu").embed(val.value(0, "image"))
    assert embedding[0, :4] == pytest.approx(expected["embedding"], abs=1e-4)


@pytest.fixture(params=["1", "2"])
def derived(request, tmp_path):
    """Predictions, an index and a feature cache of three photographs, which have moved since."""
    folder = shutil.copytree(FIXTURES / "derived" / request.param, tmp_path / "derived")
    shutil.copytree(FIXTURES / "derived/1/photos", folder / "photos", dirs_exist_ok=True)
    for header in ("index/index.json", "predictions/_predictions.json"):
        text = (folder / header).read_text()
        (folder / header).write_text(text.replace("/tmp/photos", str(folder / "photos")))
    return folder


def test_an_index_and_a_feature_cache_answer_as_they_did(derived):
    expected, model = read_json(FIXTURES / "derived/1/expected.json"), TOWERS / "bundle"
    chunks = [path.read_bytes() for path in derived.glob("cache/features/*/*")]

    def found(place):
        matches = Session(None).search(
            model, derived / place, text=expected["text"], cache=derived / "cache"
        )
        return {Path(image).name: score for image, score in matches}

    for place in ("index", "photos"):
        assert found(place) == pytest.approx(dict(expected["matches"]), abs=1e-5)
    assert [path.read_bytes() for path in derived.glob("cache/features/*/*")] == chunks
    assert Session(None).index(model, derived / "photos", derived / "index").images == 3
    assert found("index") == pytest.approx(dict(expected["matches"]), abs=1e-5)


def test_predictions_are_taken_up(derived):
    before = pq.read_table(derived / "predictions").sort_by("image")
    Session(None).predict(TOWERS / "bundle", derived / "photos", derived / "predictions")
    after = pq.read_table(derived / "predictions").sort_by("image")
    assert after["image"].to_pylist() == ["0.png", "1.png", "2.png"]
    np.testing.assert_allclose(*(t["embedding"].to_pylist() for t in (after, before)), atol=1e-5)


def test_a_bundle_that_lower_cases_opens_whole():
    expected = read_json(FIXTURES / "formats_with_towers/6/expected.json")
    model = capsight.load(FIXTURES / "formats_with_towers/6/bundle", device="cpu")
    for row in model.embed_text(["A Red SQUARE", "a red square"]):
        assert row[:4] == pytest.approx(expected["embedding"], abs=1e-4)


TRAINING = FIXTURES / "training/1"


def test_best_weights_a_reference_sample_and_starting_scores_open_whole():
    best = BestCheckpoint(TRAINING / "best", KeepBestConfig(metric="val/loss", better="lower"))
    assert (best.best["step"], best.best["value"]) == (4, 3.25)
    assert not best.offer(5, {"val/loss": 3.5}, None)
    kept = best.load(Bundle.load(TRAINING / "best/a"))
    reference = load_reference(TRAINING / "reference.safetensors")
    assert reference.shape == (26, kept.network.pooled_size)
    scores = read_versioned(TRAINING / "starting_scores.json", scoring.FORMAT_VERSION)
    assert starting_metrics(scores["scores"])["top1"] == pytest.approx(8 / 30)


def test_a_tasks_checkpoint_is_resumed(corpus, tmp_path, capsys):
    from capsight.evaluation.tasks.resuming import task_folder

    bundle = Bundle.load(TRAINING / "best/a")
    settings = {"epochs": 2, "batch_size": 8, "precision": "fp32"}
    task = AugmentedLinearTask(data=str(corpus.folder / "labelled"), **settings)
    with task_folder(task, bundle, context(tmp_path)) as folder:
        pass
    shutil.copytree(TRAINING / "task_checkpoints", folder / "checkpoints")
    tuned = build_task(task, context(tmp_path)).sub_model(bundle)
    assert "Resuming this task from step 1," in capsys.readouterr().out
    assert tuned.history.rows[0]["train/loss"] == pytest.approx(1.621, abs=1e-3)


def test_a_runs_folder_is_listed_with_its_model_and_outputs(tmp_path):
    folder = tmp_path / ".capsight/work/run-1fe469c9"
    (folder / "workspace/artifacts").mkdir(parents=True)
    shutil.copy(TRAINING / "run/run.json", folder)
    shutil.copy(TRAINING / "run/registered.json", folder / "workspace/artifacts")
    for stored, root in product(TRAINING.glob("run/*.stored"), (tmp_path, folder / "workspace")):
        shutil.copy(stored, root / stored.stem)
    (run,) = capsight.Workspace(tmp_path).runs()
    assert (run.status, run.model, run.is_applied) == ("finished", "models:/capsight/1", True)


def test_groups_records_image_scores_and_training_digests_open_whole():
    folder = FIXTURES / "verdicts/1"
    assert read_groups(folder, "test").tolist() == [0, 0, 2, 3, 4, 5]
    tested = read_records(folder / RECORDS, "", split=["test"]).to_pylist()
    assert (tested[3]["id"], tested[3]["columns"]) == ("p3", {"price": 1.5})
    samples = ImageScores.load(folder / SAMPLES)
    assert (samples.metric, samples.digests) == ("cider_d", [row["digest"] for row in tested])
    digests = read_records(folder / RECORDS, "")["digest"].to_pylist()
    seen = TrainingImages.load(folder / "digests.npz").among(digests, "test")
    assert seen == set(digests) - set(samples.digests)
    assert list(audit_lines(read_json(folder / AUDIT))) == ["sets of copies (1): p0 = p1"]
