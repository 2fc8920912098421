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
from capsight.inference.feature_cache import FeatureCache, FeatureTable
from capsight.inference.pixels import PixelBatch
from capsight.models.backbones.base import Features
from capsight.models.network import Network
from capsight.models.published.text_tower import TextTower
from capsight.plugins import BACKBONES
from capsight.utils.batching import batched

Batches = Callable[[list[int]], Iterator[PixelBatch[int]]]
"""A function from the places of some images to their pixels, with those places as the keys."""
_TEXTS_AT_A_TIME = 32


class ImageFeatures(NamedTuple):
    pooled: FeatureTable
    maps: FeatureTable | None = None

    def of(self, keys: Sequence[int]) -> Features:
        pooled = self.pooled.rows(keys)
        return Features(self.maps.rows(keys) if self.maps else pooled[:, :, None, None], pooled)


class TextFeatures(NamedTuple):
    table: FeatureTable

    def of(self, texts: Sequence[str]) -> Tensor:
        return self.table.rows(list(map(_text_key, texts)))


def bytes_per_image(network: Network) -> int:
    """The size of what its heads read."""
    return 4 * (network.pooled_size + math.prod(network.map_shape or [0]))


def image_features(
    cache: FeatureCache,
    network: Network,
    view: Preprocessing,
    keys: Sequence[int],
    batches: Batches,
    for_heads: bool = False,
) -> ImageFeatures:
    """Cached fp32 features. The network must be on its device, and in evaluation mode."""
    with_maps = bool(for_heads and network.map_shape)

    @torch.no_grad()
    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Sequence[Tensor]]]:
        for batch in (batch for batch in batches(places) if batch.read):
            feature_map, pooled = network.features(batch.images)
            # A copy, or a class token would keep all its image's tokens in memory.
            yield batch.read, [pooled.clone(), feature_map][: 1 + with_maps]

    shape = network.architecture
    backbone = fingerprint(shape.model.backbone, "pretrained", *FULLY_TRAINED, *PINS)
    backbone += "".join(BACKBONES.code_of(backbone_family(shape.model.backbone.name)).values())
    pooled = (
        backbone,
        shape.pooling,
        cache.weights_digest(network.backbone),
        view.model_dump_json(exclude_defaults=True),
    )
    identities = [pooled, (*pooled, network.map_shape)][: 1 + with_maps]
    return ImageFeatures(*cache.filled(identities, keys, compute, "images"))


def text_features(cache: FeatureCache, tower: TextTower, texts: Iterable[str]) -> TextFeatures:
    # By length, so that a batch has little padding.
    distinct = sorted(set(texts), key=lambda text: (len(text), text))

    @torch.no_grad()
    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Sequence[Tensor]]]:
        for chunk in batched(places, _TEXTS_AT_A_TIME):
            yield chunk, [tower([distinct[place] for place in chunk]).clone()]

    identity = (cache.weights_digest(tower), tower.reading.model_dump_json(exclude_defaults=True))
    return TextFeatures(*cache.filled([identity], list(map(_text_key, distinct)), compute, "texts"))


def _text_key(text: str) -> int:
    return content_digest(text.encode(errors="surrogatepass")) >> 1
