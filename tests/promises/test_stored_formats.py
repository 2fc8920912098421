"""What each released format version stored still opens, and means the same."""

import json

import pytest

import capsight
from capsight.config.loading import config_from_presets, load_config
from capsight.data.shards import Shards
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import agrees, golden_outputs
from capsight.tracking.record import TrainingRecord
from capsight.utils.files import read_json
from support import FIXTURES, evaluated, validation_loss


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
