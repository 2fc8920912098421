"""The language-only control."""

from typing import Self

from torch import Tensor

from capsight.config.sections.towers import BackboneConfig
from capsight.models.backbones.base import Backbone

_FEATURES = 2048


class Blind(Backbone):
    sees_images = False

    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> Self:
        return cls()

    def forward(self, images: Tensor) -> Tensor:
        return images.new_ones(images.shape[0], _FEATURES, 1, 1)
