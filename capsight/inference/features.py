"""What the towers make of images and texts, computed once for their weights and preprocessing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsight.config.fingerprint import fingerprint
from capsight.config.sections.towers import FULLY_TRAINED, PINS, backbone_family
from capsight.data.digests import content_digest
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.inference.feature_cache import FeatureCache, Table
from capsight.models.backbones.base import Features
from capsight.models.network import Network
from capsight.models.published.text_tower import TextTower
from capsight.plugins import BACKBONES

Batches = Callable[[list[int]], Iterator[tuple[Sequence[int], Tensor]]]
"""From some images' places, to batches: their places, and their normalised pixels on the device."""
_TEXTS_AT_A_TIME = 32


class ImageFeatures(NamedTuple):
    pooled: Table
    maps: Table | None = None

    def of(self, keys: Sequence[int]) -> Features:
        pooled = self.pooled.rows(keys)
        return Features(self.maps.rows(keys) if self.maps else pooled[:, :, None, None], pooled)


class TextFeatures(NamedTuple):
    table: Table

    def of(self, texts: Sequence[str]) -> Tensor:
        return self.table.rows(list(map(_text_key, texts)))


def bytes_per_image(network: Network) -> int:
    """Of what its heads read."""
    return 4 * (network.pooled_size + network.objective.reads_map * math.prod(network.map_shape))


def image_features(
    cache: FeatureCache,
    network: Network,
    view: Preprocessing,
    keys: Sequence[int],
    batches: Batches,
    with_maps: bool = False,
) -> ImageFeatures:
    """In fp32. The network is on its device, and its backbone in evaluation mode."""

    @torch.no_grad()
    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Sequence[Tensor]]]:
        for own, images in batches(places):
            feature_map, pooled = network.features(images)
            # A copy, or a class token would keep all its image's tokens in memory.
            yield own, [pooled.clone(), feature_map][: 1 + with_maps]

    shape = network.architecture
    backbone = fingerprint(shape.model.backbone, "pretrained", *FULLY_TRAINED, *PINS)
    backbone += "".join(BACKBONES.code_of(backbone_family(shape.model.backbone.name)).values())
    pooled = (backbone, shape.pooling, cache.weights_digest(network.backbone), fingerprint(view))
    identities = [pooled, (*pooled, network.map_shape)][: 1 + with_maps]
    return ImageFeatures(*cache.filled(identities, keys, compute, "images"))


def text_features(cache: FeatureCache, tower: TextTower, texts: Iterable[str]) -> TextFeatures:
    # By length, so that a batch has little padding.
    distinct = sorted(set(texts), key=lambda text: (len(text), text))

    @torch.no_grad()
    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Sequence[Tensor]]]:
        for start in range(0, len(places), _TEXTS_AT_A_TIME):
            own = places[start : start + _TEXTS_AT_A_TIME]
            yield own, [tower([distinct[place] for place in own]).clone()]

    identity = (cache.weights_digest(tower), fingerprint(tower.reading))
    return TextFeatures(*cache.filled([identity], list(map(_text_key, distinct)), compute, "texts"))


def _text_key(text: str) -> int:
    return content_digest(text.encode(errors="surrogatepass")) >> 1
