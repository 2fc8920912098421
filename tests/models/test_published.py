"""Published towers give their own library's outputs, on real photographs."""

import os
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_file
from torch.nn.functional import normalize

import capsight
from capsight.config.loading import config_from_presets
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.convert.importers import import_checkpoint
from capsight.inference.model import Model
from capsight.inference.predictor import PredictionRequest, Predictor
from capsight.models.published.sources import BACKBONE, TEXT_TOWER, WeightsSource
from capsight.models.published.text_tower import TextTower
from capsight.training.initial_weights import differs_from_its_processor
from tiny_models import TEXT_LIMIT, as_sentence_encoder, config_for, started

TEXTS = ["a red circle", "a large blue square above a small green triangle", "a photo"]


def stored(bundle, folder):
    bundle.save(folder)
    return capsight.load(folder, device="cpu")


def pixels_by_transformers(place, photographs):
    return hf.AutoImageProcessor.from_pretrained(place, backend="pil")(
        photographs, return_tensors="pt"
    ).pixel_values


@pytest.mark.parametrize("name", ["dinov2", "registers", "vit", "swin", "resnet", "convnext"])
@torch.no_grad()
def test_each_hugging_face_family(name, hub, corpus, photographs, tmp_path):
    bundle = started(corpus, config_for(hub, name, preset="caption"))
    output = hf.AutoModel.from_pretrained(hub / name)(
        pixels_by_transformers(hub / name, photographs)
    )
    # That checkpoint is a classifier's, which reads the class token and has no pooler.
    expected = output.last_hidden_state[:, 0] if name == "vit" else output.pooler_output.flatten(1)
    np.testing.assert_allclose(stored(bundle, tmp_path).embed(photographs), expected, atol=1e-5)
    assert bundle.network.map_shape == (16, 4, 4)
    assert not differs_from_its_processor(bundle, tmp_path)


def test_a_processor_with_steps_of_its_own_is_noticed(hub, corpus, tmp_path):
    shutil.copytree(hub / "vit", tmp_path / "vit")
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    hf.LevitImageProcessor(**sizes).save_pretrained(tmp_path / "vit")
    assert differs_from_its_processor(
        started(corpus, config_for(tmp_path, "vit", preset="caption")), tmp_path
    )


@pytest.mark.parametrize("name", ["siglip", "clip"])
@torch.no_grad()
def test_a_pair_begins_at_its_own_scores(name, hub, corpus, photographs, tmp_path):
    config = config_for(hub, name, overrides={"model.contrastive.hidden": 8})
    model, padding = (
        stored(started(corpus, config), tmp_path),
        "max_length" if name == "siglip" else True,
    )
    texts = hf.AutoTokenizer.from_pretrained(hub / name)(
        TEXTS, padding=padding, return_tensors="pt"
    )
    theirs = hf.AutoModel.from_pretrained(hub / name)(
        input_ids=texts.input_ids, pixel_values=pixels_by_transformers(hub / name, photographs)
    )
    np.testing.assert_allclose(
        model.similarity(photographs, TEXTS), theirs.image_embeds @ theirs.text_embeds.T, atol=1e-5
    )
    found = model.classify_with_scores(photographs, TEXTS, templates="{}")
    expected = theirs.logits_per_image.softmax(dim=1)
    np.testing.assert_allclose([list(item.scores.values()) for item in found], expected, atol=1e-4)
    assert [item.label for item in found] == [TEXTS[place] for place in expected.argmax(dim=1)]


@pytest.mark.parametrize(
    "name",
    [
        "test_vit.r160_in1k",  # A class token.
        "test_vit3.r160_in1k",  # An attention pool.
        "deit_tiny_distilled_patch16_224.fb_in1k",
        "mobilenetv3_small_050.lamb_in1k",  # Wider after its pooling.
        "test_convnext.r160_in1k",  # A norm after its pooling.
    ],
)
@torch.no_grad()
def test_each_timm_family_from_a_folder_and_imported(name, corpus, photographs, tmp_path):
    torch.manual_seed(0)
    theirs, file = timm.create_model(name), tmp_path / "published/model.safetensors"
    file.parent.mkdir()
    save_file(theirs.state_dict(), file)
    theirs.reset_classifier(0)
    view = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    expected = theirs.eval()(torch.stack(list(map(view, photographs))))

    backbone = {"name": f"timm/{name}", "folder": str(file.parent)}
    size = theirs.pretrained_cfg["input_size"][-1]
    config = config_from_presets(
        ["caption"], {"model.backbone": backbone, "images.resolution": size}
    )
    imported = import_checkpoint(file, None, {"model.backbone.name": f"timm/{name}"}, None, print)
    for number, bundle in enumerate((started(corpus, config), imported)):
        found = stored(bundle, tmp_path / str(number)).embed(photographs)
        np.testing.assert_allclose(found, expected, atol=1e-4 * float(expected.abs().max()))


def test_a_vit_from_scratch_or_from_a_release_is_still_averaged(photographs, tmp_path):
    config = config_from_presets(
        [], {"model.backbone.name": "timm/test_vit", "images.resolution": 32}
    )
    model = stored(Bundle.blank(config, 0), tmp_path)
    features = model.backbone.extract_features(torch.randn(2, 3, 32, 32))
    torch.testing.assert_close(features.pooled, features.map.mean(dim=(2, 3)))


def test_another_resolution_stretches_the_positions(hub, corpus, photographs):
    bundle = started(
        corpus, config_for(hub, overrides={"images.resolution": 48, "model.head.grid": None})
    )
    assert bundle.network.backbone.measure(48).map.shape[1:] == (16, 6, 6)
    assert Model(bundle, "cpu").embed(photographs).shape == (6, 16)


@pytest.mark.parametrize("mode", [None, "pooling_mode_mean_tokens", "pooling_mode_cls_token"])
@torch.no_grad()
def test_a_sentence_encoder_pools_as_it_says_whatever_the_padding(mode, hub, tmp_path):
    folder = shutil.copytree(hub / "bert", tmp_path / "bert")
    if mode:
        as_sentence_encoder(folder, {mode: True}, "Normalize")
    source = WeightsSource(
        TEXT_TOWER, config_for(tmp_path, "dinov2", "bert").model.contrastive.text_tower
    )
    model, tokenizer = (
        hf.AutoModel.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    alone = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    expected = [item[0] if mode == "pooling_mode_cls_token" else item.mean(dim=0) for item in alone]
    tower = TextTower.sentence_encoder(source)
    torch.testing.assert_close(tower(TEXTS), torch.stack(expected))
    assert tower.reading.max_length == TEXT_LIMIT


@pytest.mark.parametrize(
    ("pooling", "others", "named"),
    [
        ({"pooling_mode_max_tokens": True}, [], "max_tokens"),
        ({"pooling_mode_cls_token": True}, ["Dense"], "Dense"),
    ],
)
def test_a_sentence_encoder_that_would_be_misread_is_refused(pooling, others, named, hub, tmp_path):
    as_sentence_encoder(shutil.copytree(hub / "bert", tmp_path / "bert"), pooling, *others)
    source = WeightsSource(
        TEXT_TOWER, config_for(tmp_path, "dinov2", "bert").model.contrastive.text_tower
    )
    with pytest.raises(CapsightError, match=named):
        TextTower.sentence_encoder(source)


@pytest.mark.parametrize(
    ("backbone", "text_tower", "overrides", "message"),
    [
        ("dinov2", "paired", {}, "no CLIP or SigLIP"),
        ("bert", "own", {}, "not an image encoder"),
        ("dinov2", "vit", {}, "not a text encoder"),
        ("nowhere", "own", {}, "nowhere is not a folder"),
        ("siglip", None, {"model.backbone.sha256": "0"}, "sha256 is not the digest"),
        ("siglip", None, {"model.backbone.pretrained": False}, "needs weights to start from"),
    ],
)
def test_a_wrong_tower_is_explained(backbone, text_tower, overrides, message, hub, corpus):
    with pytest.raises(CapsightError, match=message):
        started(corpus, config_for(hub, backbone, text_tower, overrides))


def test_a_damaged_tower_in_a_bundle_is_explained(hub, corpus, tmp_path):
    started(corpus, config_for(hub)).save(tmp_path)
    (tmp_path / "text_tower/model.safetensors").write_bytes(b"cut")
    with pytest.raises(CapsightError, match="text_tower: unreadable tower"):
        Bundle.load(tmp_path)
    shutil.rmtree(tmp_path / "image_tower")
    with pytest.raises(CapsightError, match=r"image_tower: unreadable tower \(it is missing"):
        Bundle.load(tmp_path)


def from_the_hub(corpus, preset):
    try:
        return started(corpus, config_from_presets([preset]))
    except CapsightError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs huggingface.co: {error}")


@torch.no_grad()
def test_dinov2_and_minilm_from_the_hub(corpus, photographs, monkeypatch):
    monkeypatch.setenv("CAPSIGHT_TOWER_PRECISION", "fp32")
    bundle = from_the_hub(corpus, "search_small")
    name, model = "facebook/dinov2-small", bundle.network.eval().architecture.model
    pixels = hf.AutoImageProcessor.from_pretrained(name)(photographs[:2], return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(name)(**pixels).pooler_output
    rows = Predictor(bundle, "cpu").rows(photographs[:2], PredictionRequest(pooled=True))
    pooled = torch.stack([torch.from_numpy(row["embedding"]) for row in rows])
    # That processor resizes with torch, and rounds a few pixels otherwise than Pillow.
    assert torch.cosine_similarity(pooled, expected).min() > 0.9995
    dog, puppy, tax = normalize(bundle.network.text_tower(["a dog", "a puppy", "a tax return"]))
    assert dog @ puppy > 0.7 > 0.4 > dog @ tax
    assert [len(item.revision) for item in (model.backbone, model.contrastive.text_tower)] == [
        40,
        40,
    ]
    assert WeightsSource(BACKBONE, model.backbone).is_at_hand()


@pytest.mark.slow
@torch.no_grad()
def test_siglip_from_the_hub(corpus, photographs, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSIGHT_TOWER_PRECISION", "fp32")
    name, model = (
        "google/siglip2-base-patch16-224",
        stored(from_the_hub(corpus, "search"), tmp_path),
    )
    inputs = hf.AutoProcessor.from_pretrained(name)(
        text=TEXTS, padding="max_length", return_tensors="pt"
    )
    theirs = hf.AutoModel.from_pretrained(name)(
        **inputs, pixel_values=pixels_by_transformers(name, photographs)
    )
    np.testing.assert_allclose(
        model.similarity(photographs, TEXTS), theirs.image_embeds @ theirs.text_embeds.T, atol=1e-5
    )
