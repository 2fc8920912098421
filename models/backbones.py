"""Backbones: from a normalised batch to a feature map, under torchvision's parameter names."""

from collections import OrderedDict
from itertools import takewhile

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from capsight.config.schema import BackboneConfig
from capsight.models.catalog import NARROW_RESNET, check_backbone_name


def build_backbone(config: BackboneConfig) -> nn.Module:
    check_backbone_name(config.name)
    if config.name == NARROW_RESNET:
        return _narrow_resnet()
    classifier = torchvision.models.get_model(config.name, zero_init_residual=True)
    body = takewhile(lambda child: child[0] != "avgpool", classifier.named_children())
    return nn.Sequential(OrderedDict(body))


def feature_size(backbone: nn.Module, image_size: int) -> int:
    """Found by running the backbone, so that nobody has to type it."""
    was_training = backbone.training
    with torch.no_grad():
        channels = backbone.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
    backbone.train(was_training)
    return channels


def pool(feature_map: Tensor) -> Tensor:
    return feature_map.float().mean(dim=(2, 3))


def _narrow_resnet() -> nn.Module:
    """Three stages of one block, and a stride of 16: for small images on a few cores."""
    channels = 16
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, channels, 5, stride=2, padding=2, bias=False),
        bn1=nn.BatchNorm2d(channels),
        relu=nn.ReLU(inplace=True),
    )
    for stage, width in enumerate((32, 48, 64), start=1):
        shortcut = nn.Sequential(
            nn.Conv2d(channels, width, 1, stride=2, bias=False), nn.BatchNorm2d(width)
        )
        layers[f"layer{stage}"] = nn.Sequential(BasicBlock(channels, width, 2, shortcut))
        channels = width
    return nn.Sequential(layers)
