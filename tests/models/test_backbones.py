import os

import pytest
import timm
import torch
import torchvision

from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError
from capsight.models.backbones.catalog import build_backbone, check_backbone
from capsight.models.backbones.torchvision_models import torchvision_names
from capsight.training.initial_weights import with_published_weights
from support import tiny_config

# One of each family, with the layer whose input is torchvision's own last feature map.
FAMILIES = {
    "alexnet": "avgpool",
    "convnext_tiny": "avgpool",
    "densenet121": "classifier",
    "efficientnet_b0": "avgpool",
    "googlenet": "avgpool",
    "inception_v3": "avgpool",
    "mnasnet0_5": "classifier",
    "mobilenet_v2": "classifier",
    "mobilenet_v3_small": "avgpool",
    "regnet_y_400mf": "avgpool",
    "resnext50_32x4d": "avgpool",
    "shufflenet_v2_x0_5": "fc",
    "squeezenet1_1": "classifier",
    "vgg11_bn": "avgpool",
}


def build(name, size=96):
    return build_backbone(BackboneConfig(name=name), size)


@pytest.mark.filterwarnings("ignore:The default weight initialization")
@pytest.mark.parametrize(("name", "after"), FAMILIES.items())
@torch.no_grad()
def test_each_torchvision_family_gives_its_own_last_features(name, after):
    ours, theirs = build(name), torchvision.models.get_model(name)
    assert not theirs.load_state_dict(ours.library_state(), strict=False).unexpected_keys
    # Batch statistics, without which some untrained networks give all zeros.
    for module in (*ours.eval().modules(), *theirs.eval().modules()):
        module.train(isinstance(module, torch.nn.BatchNorm2d))
    images, seen = torch.randn(2, 3, 112, 112, generator=torch.Generator().manual_seed(0)), []
    theirs.get_submodule(after).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    theirs(images)
    expected = seen[0] if seen[0].ndim == 2 else seen[0].mean(dim=(2, 3))
    torch.testing.assert_close(ours.extract_features(images).pooled, expected)
    assert expected.std() > 0
    assert ours.measure(96).map.shape[1] == expected.shape[1]


def test_every_torchvision_cnn_is_of_a_tested_family():
    def family(name):
        return torchvision.models.get_model_builder(name).__module__

    assert set(map(family, torchvision_names())) == set(map(family, FAMILIES))


def test_residual_branches_start_at_zero():
    assert not build("resnet18").layer2[1].bn2.weight.any()


@pytest.mark.parametrize(
    ("name", "size", "shape"),
    [
        ("resnet10t", 64, (512, 2, 2)),
        ("vit_tiny_patch16_224", 64, (192, 4, 4)),
        ("deit_tiny_distilled_patch16_224", 32, (192, 2, 2)),
        ("swin_tiny_patch4_window7_224", 64, (768, 2, 2)),
    ],
)
def test_timm_models_give_feature_maps(name, size, shape):
    assert build(f"timm/{name}", size)(torch.zeros(2, 3, size, size)).shape[1:] == shape


def test_a_vits_patches_keep_their_places():
    backbone, images = build("timm/vit_tiny_patch16_224", 48).eval(), torch.randn(1, 3, 48, 48)
    (expected,) = backbone.model.forward_intermediates(
        images, indices=1, norm=True, intermediates_only=True
    )
    torch.testing.assert_close(backbone(images), expected)


def test_blind_ignores_the_image():
    first, second = build("blind")(torch.randn(2, 3, 32, 32))
    assert torch.equal(first, second)


def test_pretrained_timm_weights(corpus):
    config = tiny_config({"model.backbone": {"name": "timm/resnet18.a1_in1k", "pretrained": True}})
    try:
        bundle = with_published_weights(corpus.bundle(config))
    except CapsightError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs huggingface.co: {error}")
    published = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    torch.testing.assert_close(bundle.network.backbone.library_state(), published.state_dict())


def test_pretrained_torchvision_weights_come_from_its_cache(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    model = torchvision.models.squeezenet1_1()
    name = torchvision.models.SqueezeNet1_1_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / name)
    config = tiny_config({"model.backbone": {"name": "squeezenet1_1", "pretrained": True}})
    backbone = with_published_weights(corpus.bundle(config)).network.backbone
    torch.testing.assert_close(backbone.features.state_dict(), model.features.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resnet_50"}, "Did you mean resnet50"),
        ({"name": "timm/resnet18.a1_ink"}, r"Did you mean timm/resnet18\.a1_in1k"),
        ({"name": "vit_b_16"}, "come from timm"),
        ({"name": "blind", "pretrained": True}, "no published weights"),
    ],
)
def test_a_wrong_backbone_is_explained(settings, message):
    with pytest.raises(CapsightError, match=message):
        check_backbone(BackboneConfig(**settings))


def test_too_small_an_image_is_explained():
    with pytest.raises(CapsightError, match=r"images\.resolution is 16"):
        build("alexnet").measure(16)
