import pytest
import torch
import torchvision
from torch import nn

from capsight.config.loading import config_from_presets
from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.backbones.catalog import build_backbone
from capsight.training.optim.optimizer import parameter_groups


def resnet(name, depth, shortcut):
    with torch.device("meta"):
        return build_backbone(BackboneConfig(name=name, depth=depth, shortcut=shortcut), 32)


@pytest.mark.parametrize(
    ("name", "depth", "blocks", "changes"),
    [
        *(("cifar_resnet", 6 * n + 2, 3 * n, 2) for n in (1, 3, 5, 18)),
        *(("imagenet_resnet", *shape, 3) for shape in ((18, 8), (34, 16))),
        *(("imagenet_resnet", depth, (depth - 2) // 3, 4) for depth in (50, 101, 152, 200)),
    ],
)
def test_every_depth_and_shortcut(name, depth, blocks, changes):
    for shortcut, projections in {"A": 0, "B": changes, "C": blocks}.items():
        layers = resnet(name, depth, shortcut).modules()
        # The classifier is the last layer of the depth.
        assert sum(isinstance(layer, nn.Conv2d) for layer in layers) == depth - 1 + projections
    side, shape = (
        (32, (64, 8, 8)) if name == "cifar_resnet" else (64, (2048 if depth > 34 else 512, 2, 2))
    )
    if depth <= 50:
        real = build_backbone(BackboneConfig(name=name, depth=depth), side).eval()
        assert real(torch.zeros(1, 3, side, side)).shape[1:] == shape


@pytest.mark.parametrize("depth", [18, 50, 152])
def test_shortcut_b_is_torchvisions_resnet(depth):
    with torch.device("meta"):
        theirs = torchvision.models.get_model(f"resnet{depth}").state_dict()
    ours = resnet("imagenet_resnet", depth, "B").state_dict()
    assert {k: v.shape for k, v in ours.items()} == {
        k: v.shape for k, v in theirs.items() if "fc" not in k
    }


def test_shortcut_a_subsamples_and_pads_with_zeros():
    block = build_backbone(BackboneConfig(name="cifar_resnet"), 32).layer2[0].eval()
    features = torch.rand(1, 16, 7, 7)
    expected = torch.cat([features[:, :, ::2, ::2], torch.zeros(1, 16, 4, 4)], dim=1)
    torch.testing.assert_close(block(features), expected)


def test_resnet20_has_the_papers_size():
    network = Bundle.blank(config_from_presets(["resnet20"]), 10).network
    assert sum(parameter.numel() for parameter in network.parameters()) == 269_722


def test_vgg():
    config = config_from_presets(["vgg"])
    network = Bundle.blank(config, 10).network
    widths = [m.out_channels for m in network.modules() if isinstance(m, nn.Conv2d)]
    assert widths == [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6
    dropped = []
    for module in (m for m in network.modules() if isinstance(m, nn.Dropout)):
        module.register_forward_hook(lambda module, *_: dropped.append(module.p))
    feature_map = network.backbone(torch.zeros(2, 3, 32, 32))
    assert network.textual(feature_map.flatten(1)).shape == (2, 10)
    assert dropped == [0.3] + [0.4] * 7 + [0.5] * 2
    plain, biases = parameter_groups(network, config.optimizer)[1:]
    assert [len(p) for p in biases["params"]] == [512, 10]
    assert [(g["factor"], g["weight_decay"]) for g in (plain, biases)] == [(1, 5e-4), (2, 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.backbone.depth": 21}, r"6n \+ 2"),
        ({"model.backbone": {"name": "imagenet_resnet"}}, "Choose from: 18, 34"),
        ({"model.backbone": {"name": "resnet18", "depth": 34}}, "depth and shortcut are for"),
        ({"optimizer.dampening": 0.1}, "Nesterov momentum has no dampening"),
        ({"optimizer.schedule.max_lr": 0.4}, "end of a warm-up"),
        ({"train": {"steps": 5, "epochs": 5}}, "give steps or epochs"),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(change, message):
    with pytest.raises(CapsightError, match=message):
        config_from_presets(["resnet20"], change)


def test_an_override_displaces_what_it_rules_out():
    change = {"train.steps": 9, "optimizer": {"name": "adamw", "schedule.name": "cosine"}}
    config = config_from_presets(["resnet20"], change | {"model.backbone.name": "resnet18"})
    assert (config.train.epochs, config.model.backbone.depth, list(config.evaluate)) == (
        None,
        None,
        ["test"],
    )
    assert (config.optimizer.nesterov, config.optimizer.schedule.drop_epochs) == (False, ())
