"""From a name to its backbone. Torch is imported only when a name needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from capsight.config.sections.towers import BackboneConfig, backbone_family
from capsight.plugins import BACKBONES

if TYPE_CHECKING:
    from capsight.models.backbones.base import Backbone


def backbone_class(name: str) -> type[Backbone]:
    return BACKBONES.load(backbone_family(name))


def check_backbone(config: BackboneConfig) -> None:
    if config.pretrained or config.name not in BACKBONES:
        backbone_class(config.name).check(config)


def build_backbone(config: BackboneConfig, image_size: int) -> Backbone:
    kind = backbone_class(config.name)
    kind.check(config)
    return kind.build(config, image_size)
