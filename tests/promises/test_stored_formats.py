"""What each released format version stored still opens, and means the same."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import capsight
from capsight.api.session import Session
from capsight.config.loading import config_from_presets, load_config
from capsight.data.shards import Shards
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import agrees, golden_outputs
from capsight.tracking.record import TrainingRecord
from capsight.utils.files import read_json
from support import FIXTURES, evaluated, validation_loss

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
