"""Backbones: from a normalised batch to a feature map, under their library's parameter names."""

from collections import OrderedDict
from itertools import takewhile
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from capsight.config.exclusive_keys import RESNET_FAMILY
from capsight.config.schema import BackboneConfig
from capsight.errors import CapsightError
from capsight.models.backbones.catalog import BLIND, NARROW_RESNET, VGG, check_backbone, is_timm
from capsight.models.backbones.resnet import build_resnet
from capsight.models.backbones.timm_models import TimmBackbone
from capsight.models.backbones.vgg import build_vgg
from capsight.models.weights import distinct_weights, load_strictly

CLASSIFIER_PARTS = ("avgpool", "fc", "classifier")
AUXILIARY_PARTS = ("AuxLogits", "aux1", "aux2")
_INCEPTIONS = ("googlenet", "inception_v3")
_BLIND_FEATURES = 2048


class PixelStatistics(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET = PixelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class _Blind(nn.Module):
    """The language-only control."""

    def forward(self, images: Tensor) -> Tensor:
        return images.new_ones(images.shape[0], _BLIND_FEATURES, 1, 1)


def build_backbone(config: BackboneConfig, image_size: int) -> nn.Module:
    """With random weights: building never downloads."""
    check_backbone(config)
    if config.name == NARROW_RESNET:
        return _narrow_resnet()
    if config.name in RESNET_FAMILY:
        return build_resnet(config)
    if config.name == VGG:
        return build_vgg()
    if config.name == BLIND:
        return _Blind()
    if is_timm(config.name):
        return TimmBackbone(config.name, image_size)
    options: dict[str, Any] = {}
    if config.name.startswith(("resnet", "resnext", "wide_resnet")):
        options = {"zero_init_residual": True}
    elif config.name in _INCEPTIONS:
        options = {"aux_logits": False, "init_weights": True}
    return _body(torchvision.models.get_model(config.name, **options))


def library_module(backbone: nn.Module) -> nn.Module:
    """The module whose state dict has the names that torchvision or timm use."""
    return backbone.model if isinstance(backbone, TimmBackbone) else backbone


def published_statistics(backbone: nn.Module, name: str) -> PixelStatistics:
    """How the publisher's weights expect their pixels."""
    if isinstance(backbone, TimmBackbone):
        return PixelStatistics(*(tuple(backbone.description[key]) for key in ("mean", "std")))
    # torchvision's Inceptions renormalise inside the model; here the preprocessing does it.
    return PixelStatistics((0.5,) * 3, (0.5,) * 3) if name in _INCEPTIONS else IMAGENET


def load_published_weights(backbone: nn.Module, name: str) -> PixelStatistics:
    try:
        if isinstance(backbone, TimmBackbone):
            published: nn.Module = TimmBackbone(name, backbone.image_size, pretrained=True)
        else:
            choices = torchvision.models.get_model_weights(name)
            # The first ImageNet weights, as the original uses.
            weights = choices.__members__.get("IMAGENET1K_V1", choices.DEFAULT)
            published = _body(torchvision.models.get_model(name, weights=weights))
    except Exception as error:  # Each hub and HTTP client has exceptions of its own.
        raise CapsightError(
            f"model.backbone.pretrained: the weights of {name} could not be fetched ({error}). "
            "Check the network, or `capsight import` a file of them and start from that."
        ) from error
    load_strictly(backbone, distinct_weights(published), name)
    return published_statistics(backbone, name)


def feature_size(backbone: nn.Module, image_size: int) -> int:
    """Found by running the backbone, so that nobody has to type it."""
    was_training = backbone.training
    try:
        with torch.no_grad():
            channels = backbone.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise CapsightError(
            f"images.resolution is {image_size}, which this backbone cannot take ({error}). "
            "Try 224."
        ) from error
    backbone.train(was_training)
    return channels


def _body(classifier: nn.Module) -> nn.Module:
    """Each of torchvision's CNNs runs its children in order; these are the ones before pooling."""
    children = takewhile(
        lambda child: child[0] not in CLASSIFIER_PARTS, classifier.named_children()
    )
    body = OrderedDict((name, part) for name, part in children if name not in AUXILIARY_PARTS)
    if isinstance(classifier, torchvision.models.DenseNet):
        body["relu"] = nn.ReLU()  # It has this one in `forward` only.
    backbone = nn.Sequential(body)
    # Saved with the state dict; without it, torchvision takes an MNASNet for an older design.
    backbone._version = classifier._version
    return backbone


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
