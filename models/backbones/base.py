"""What every backbone offers."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from capsight.config.base import Section
from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError

State = dict[str, Tensor]


class PixelStatistics(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET = PixelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class View(NamedTuple):
    """How a publisher makes a square of an image: resized, then cropped at its centre."""

    size: int
    resize_to: int
    interpolation: str
    squash: bool = False
    floor_crop: bool = False


class Features(NamedTuple):
    map: Tensor
    """(images, channels, height, width)."""
    pooled: Tensor
    """(images, channels), in fp32."""

    @classmethod
    def averaged(cls, feature_map: Tensor) -> "Features":
        return cls(feature_map, feature_map.float().mean(dim=(2, 3)))


class Backbone(nn.Module):
    """`forward` takes a normalised batch, and gives its feature map."""

    Settings: ClassVar[type[Section]] = Section
    library: ClassVar[str | None] = None
    """The package that publishes its weights, and can load an export of them."""
    sees_images: ClassVar[bool] = True
    has_unused_weights: ClassVar[bool] = False
    published_statistics: PixelStatistics = IMAGENET
    """How the publisher's weights expect their pixels."""
    published_view: View | None = None

    @classmethod
    def check(cls, config: BackboneConfig) -> None:
        """Refuses what cannot be built, before any long work."""
        if "/" in config.name:
            raise CapsightError(f"model.backbone.name: there is no {config.name}. End it at the /.")
        if config.pretrained and not cls.library:
            raise CapsightError(
                f"{config.name} has no published weights. Unset model.backbone.pretrained."
            )

    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> "Backbone":
        """Builds the backbone with random weights: building never downloads."""
        return cls(cls.Settings(**config.settings))

    @classmethod
    def published(cls, config: BackboneConfig, image_size: int) -> "Backbone":
        """Builds the backbone with the weights that its `library` publishes."""
        raise NotImplementedError

    @classmethod
    def without_classifier(cls, name: str, state: State) -> State:
        """The backbone's part of a checkpoint of its library."""
        return state

    @classmethod
    def published_size(cls, name: str) -> int | None:
        return None

    @property
    def library_module(self) -> nn.Module:
        """The module whose weights have the library's names."""
        return self

    def library_state(self) -> State:
        return self.library_module.state_dict()

    def extract_features(self, images: Tensor) -> Features:
        return Features.averaged(self(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        """The last feature map at each resolution, finest first."""
        return [self(images)]

    def checkpoint_blocks(self) -> Iterator[nn.Module]:
        """The units of activation checkpointing: the outermost parts that hold weighted layers."""
        return _blocks(self.library_module)

    def measure(self, image_size: int) -> Features:
        """The features of one blank image, which show the backbone's output shapes."""
        was_training = self.training
        try:
            with torch.no_grad():
                features = self.eval().extract_features(torch.zeros(1, 3, image_size, image_size))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise CapsightError(
                f"images.resolution is {image_size}, which this backbone cannot take ({error}). "
                "Try 224."
            ) from error
        self.train(was_training)
        return features


class PoolingBackbone(Backbone):
    """A backbone that has a pooling of its own, such as a class token or an attention pool."""

    pools_itself = True
    """Whether it uses that pooling. If false, its map is averaged."""

    def map_and_pooled(self, images: Tensor) -> Features:
        raise NotImplementedError

    def forward(self, images: Tensor, with_pooled: bool = False) -> Any:
        """Computes the map and the pooled features together, since this is what is compiled."""
        features = self.map_and_pooled(images)
        return features if with_pooled else features.map

    def extract_features(self, images: Tensor) -> Features:
        return self(images, with_pooled=True)


class SequentialBackbone(nn.Sequential, Backbone):
    def stage_maps(self, images: Tensor) -> list[Tensor]:
        by_size = {}
        for part in _in_order(self):
            images = part(images)
            by_size[images.shape[2:]] = images
        return list(by_size.values())


def _in_order(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Sequential):
        yield from (part for child in module for part in _in_order(child))
    else:
        yield module


def _blocks(parent: nn.Module) -> Iterator[nn.Module]:
    for child in parent.children():
        if any(list(layer.parameters(recurse=False)) for layer in child.children()):
            yield child
        else:
            yield from _blocks(child)
