"""A backbone: a two-layer network on each patch of the image."""

from pydantic import Field
from torch import Tensor, nn

from capsight.extend import Backbone, Section


class PatchSettings(Section):
    patch: int = Field(default=8, ge=1)
    width: int = Field(default=32, ge=1)


class Patches(Backbone):
    Settings = PatchSettings

    def __init__(self, settings: PatchSettings) -> None:
        super().__init__()
        patch, width = settings.patch, settings.width
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, patch, patch), nn.GELU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
