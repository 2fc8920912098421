"""Frozen towers and their cache, partly trained towers, and contrastive batches."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchvision

import capsight
from capsight.config.sections.towers import TowerConfig
from capsight.inference.bundle import Bundle
from capsight.inference.model import Model
from capsight.models.adaptation import adapt, blocks_of, merge_lora
from capsight.models.backbones.stem import StemTokens
from capsight.models.weights import distinct_weights, read_safetensors
from support import evaluated
from tiny_models import config_for, started, trained

NO_DROPOUT = {"model.contrastive.dropout": 0.0, "model.head.dropout": 0.0}
SGD = {"optimizer": {"name": "sgd", "lr": 0.05, "backbone_lr": 0.05}}


def assert_alike(first, second):
    for name in ("train/loss", "val/loss"):
        assert first[1][name] == pytest.approx(second[1][name], rel=1e-4)
    torch.testing.assert_close(
        *(distinct_weights(item[0].network) for item in (first, second)), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("preset", "backbone", "text_tower", "objective"),
    [
        ("search", "siglip", None, "contrastive"),
        ("search_small", "dinov2", "bert", "contrastive_captioning"),
        ("caption", "resnet", None, "captioning"),
    ],
)
def test_cached_and_uncached_training_agree(
    preset, backbone, text_tower, objective, hub, corpus, tmp_path
):
    def run(**overrides):
        found = SGD | {"model.objective": objective, "model.head.grid": 2} | overrides
        return trained(corpus, config_for(hub, backbone, text_tower, found, preset), tmp_path)

    uncached, cached, again = run(runtime={"feature_cache_gb": 0}), run(), run(train={"seed": 1})
    assert_alike(cached, uncached)
    assert (cached[2], again[2]) == (48 + 10, 0)
    assert uncached[2] > 48 + 10


@pytest.mark.parametrize(
    "trained_part", [{"trained_blocks": 1}, {"trained_blocks": 2, "lora_rank": 2}]
)
def test_the_last_blocks_learn_the_same_from_cached_tokens(trained_part, hub, corpus, tmp_path):
    def run(**overrides):
        found = SGD | {f"model.backbone.{key}": value for key, value in trained_part.items()}
        return trained(corpus, config_for(hub, overrides=found | overrides), tmp_path)

    uncached, cached = run(runtime={"feature_cache_gb": 0}), run()
    assert_alike(cached, uncached)
    assert (cached[2], uncached[2] >= 48) == (0, True)
    network, images = cached[0].network.eval(), torch.randn(2, 3, 32, 32)
    start = started(corpus, config_for(hub)).network.features(images).pooled
    in_two_parts = network.features(StemTokens(*network.stem(images)))
    torch.testing.assert_close(in_two_parts, network.features(images))
    assert not torch.allclose(in_two_parts.pooled, start, atol=1e-3)


def test_a_probe_takes_the_features_that_training_left(hub, corpus, tmp_path):
    bundle, _, _ = trained(corpus, config_for(hub), tmp_path / "cache")
    for split in ("train", "val"):
        for number, image in enumerate(sorted((corpus.folder / "captioned" / split).glob("*.png"))):
            (place := tmp_path / "labelled" / split / f"class{number % 2}").mkdir(
                parents=True, exist_ok=True
            )
            (place / image.name).write_bytes(image.read_bytes())
    bundle.network.backbone.register_forward_hook(lambda *_: pytest.fail("it ran the backbone"))
    assert "top1" in evaluated(bundle, {"kind": "knn", "data": tmp_path / "labelled"}, tmp_path)


def test_features_that_would_not_fit_are_computed_each_time(hub, corpus, tmp_path, capsys):
    config = config_for(hub, overrides={"runtime.feature_cache_gb": 1e-6, "train.steps": 12})
    assert trained(corpus, config, tmp_path)[2] >= 12 * 8
    assert "Raise runtime.feature_cache_gb" in capsys.readouterr().out
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) <= 1000


@pytest.mark.parametrize(
    ("objective", "text_tower", "loss"),
    [
        ("contrastive", "paired", "sigmoid"),
        ("contrastive", "own", "softmax"),
        ("contrastive_captioning", "paired", "softmax"),
    ],
)
def test_micro_batches_change_nothing(objective, text_tower, loss, hub, corpus, tmp_path):
    found = NO_DROPOUT | SGD | {"model.objective": objective, "model.contrastive.loss": loss}
    found |= {"model.backbone.frozen": False, "train.steps": 3}
    configs = (
        config_for(hub, "siglip", text_tower, found | {"train.micro_batch_size": size})
        for size in (8, 3)
    )
    whole, parts = (trained(corpus, config, tmp_path) for config in configs)
    assert_alike(whole, parts)
    assert (
        whole[0].network.contrastive.log_scale
        != started(corpus, config_for(hub, "siglip", text_tower)).network.contrastive.log_scale
    )
    if objective == "contrastive_captioning":
        losses = [
            whole[1][f"val/loss{part}"][3] for part in ("", "_contrastive", "_captioning_forward")
        ]
        assert losses[0] == pytest.approx(losses[1] + losses[2])


def test_both_losses_take_one_pass_of_the_backbone(hub, corpus, tmp_path):
    found = {"model.objective": "contrastive_captioning", "model.backbone.frozen": False}
    found |= {"train.checks.tasks.retrieval": None, "train.checks.keep_best": None}
    found |= {"train.checks.patience": None, "train.interpolation": []}
    assert trained(corpus, config_for(hub, overrides=found), tmp_path)[2] == 6 * 8 + 10


@pytest.mark.parametrize(
    ("backbone", "overrides", "rate"),
    [("resnet", {}, 1e-3), ("dinov2", {}, 5e-5), ("dinov2", {"optimizer.backbone_lr": 0.2}, 0.2)],
)
def test_adapt_has_a_rate_for_each_kind_of_backbone(
    backbone, overrides, rate, hub, corpus, tmp_path
):
    config = config_for(hub, backbone, "bert", overrides | {"train.steps": 2}, "adapt")
    assert trained(corpus, config, tmp_path)[1]["lr/backbone"][2] == pytest.approx(rate)


def changed(bundle, corpus, config, folder):
    """The names of the backbone's weights that its stored bundle does not have as published."""
    bundle.save(folder)
    frozen = config.model.backbone.model_copy(update={"lora_rank": None})
    plain = config.model_copy(
        update={"model": config.model.model_copy(update={"backbone": frozen})}
    )
    before, after = (
        item.network.backbone.library_state()
        for item in (started(corpus, plain), Bundle.load(folder))
    )
    assert before.keys() == after.keys()
    return [name for name in before if not torch.equal(before[name], after[name])]


def test_only_the_last_blocks_and_their_batch_norm_change(hub, corpus, tmp_path):
    config = config_for(hub, "resnet", "bert", {"model.backbone.trained_blocks": 1}, "adapt")
    names = changed(trained(corpus, config, tmp_path)[0], corpus, config, tmp_path / "model")
    assert any("running_mean" in name for name in names)
    assert {name[: len("encoder.stages.1.layers.1")] for name in names} == {
        "encoder.stages.1.layers.1"
    }


@pytest.mark.parametrize(("backbone", "text_tower"), [("siglip", "paired"), ("resnet", "bert")])
def test_lora_is_merged_on_export(backbone, text_tower, hub, corpus, tmp_path):
    found = {"model.backbone.lora_rank": 2, "model.contrastive.text_tower.lora_rank": 2}
    config = config_for(hub, backbone, text_tower, found | {"optimizer.backbone_lr": 0.01})
    bundle, images, texts = (
        trained(corpus, config, tmp_path)[0],
        corpus.val_images(),
        ["a red circle", "a cross"],
    )
    live = Model(bundle, "cpu").similarity(images, texts)
    names = changed(bundle, corpus, config, tmp_path / "model")
    assert names
    assert all(
        name.endswith(("_proj.weight", "fc1.weight", "fc2.weight", "convolution.weight"))
        for name in names
    )
    np.testing.assert_allclose(
        capsight.load(tmp_path / "model").similarity(images, texts), live, atol=1e-5
    )

    bundle.save_progress(tmp_path / "progress")
    kept = read_safetensors(tmp_path / "progress/weights.safetensors")
    assert not [name for name in kept if "base_layer" in name]
    resumed = started(corpus, config).restored(tmp_path / "progress")
    np.testing.assert_array_equal(Model(resumed, "cpu").similarity(images, texts), live)
    with pytest.raises(capsight.CapsightError, match="leaves out its frozen weights"):
        capsight.load(tmp_path / "progress")


def test_blocks_are_not_stages_or_layers():
    with torch.device("meta"):
        names = (
            "resnet18",
            "convnext_tiny",
            "swin_tiny_patch4_window7_224",
            "vit_tiny_patch16_224",
        )
        models = [*map(timm.create_model, names), torchvision.models.vgg11().features]
    assert [len(blocks_of(model)) for model in models] == [8, 18, 12, 12, 8]


@pytest.mark.parametrize("kind", ["finetune", "augmented_linear", "linear_probe"])
def test_a_hugging_face_backbone_takes_the_tasks_that_rebuild_it(kind, hub, corpus, tmp_path):
    bundle = started(corpus, config_for(hub, overrides={"model.backbone.lora_rank": 2}))
    before = {name: value.clone() for name, value in distinct_weights(bundle.network).items()}
    task = {"kind": kind, "data": corpus.folder / "labelled", "epochs": 1}
    assert 0 <= evaluated(bundle, task, tmp_path)["top1"] <= 1
    torch.testing.assert_close(distinct_weights(bundle.network), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name", ["eva02_tiny_patch14_224", "beit_base_patch16_224", "swinv2_tiny_window8_256"]
)
def test_lora_trains_and_merges_where_a_block_reads_its_layers_weight(name):
    size = 56 if "eva" in name else 64
    options = {"depths": (1, 1, 1, 1)} if "swin" in name else {"depth": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tower = timm.create_model(name, img_size=size, num_classes=0, **options).eval()
        for parameter in tower.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        adapt(tower, TowerConfig(name=name, lora_rank=2))
        images = torch.randn(2, 3, size, size)
    tower(images)[:, 0].sum().backward()
    adapters = {key: weight for key, weight in tower.named_parameters() if "lora_B" in key}
    assert any("qkv" in key for key in adapters)
    assert [key for key, weight in adapters.items() if weight.grad is None] == []
    for weight in adapters.values():
        weight.data.fill_(0.05)
    trained = tower(images)
    merge_lora(merged := copy.deepcopy(tower))
    torch.testing.assert_close(merged(images), trained, atol=1e-4, rtol=1e-3)
