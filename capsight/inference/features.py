"""What the towers make of images and texts, computed once for their weights and preprocessing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from capsight.data.digests import content_digest
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.inference.encoders import BackboneEncoder, StemEncoder, TextTowerEncoder, TowerEncoder
from capsight.inference.feature_cache import FeatureCache, FeatureTable
from capsight.inference.frozen.runner import FIRST_CHECK
from capsight.inference.pixels import PixelBatch
from capsight.inference.sample_texts import SHORT_TEXTS
from capsight.models.backbones.base import Features
from capsight.models.backbones.stem import StemTokens
from capsight.models.network import Network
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


class ImageTokens(NamedTuple):
    table: FeatureTable

    def of(self, keys: Sequence[int]) -> StemTokens:
        return StemTokens(self.table.rows(keys))


class TextFeatures(NamedTuple):
    table: FeatureTable

    def of(self, texts: Sequence[str]) -> Tensor:
        return self.table.rows(list(map(_text_key, texts)))


def bytes_per_image(network: Network) -> int:
    """The size of what is cached for the trained part to read."""
    if stem := network.stem:
        return 4 * stem.output_size
    return 4 * (network.pooled_size + math.prod(network.map_shape or [0]))


def image_features(
    cache: FeatureCache,
    network: Network,
    view: Preprocessing,
    keys: Sequence[int],
    batches: Batches,
    for_heads: bool = False,
) -> ImageFeatures:
    """Cached features. The network must be on its device, and in evaluation mode."""
    encoder, with_maps = (
        BackboneEncoder(cache, network, view),
        bool(for_heads and network.map_shape),
    )

    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Sequence[Tensor]]]:
        for batch in (batch for batch in batches(places) if batch.read):
            feature_map, pooled = encoder(batch.images)
            # A copy, or a class token would keep all its image's tokens in memory.
            yield batch.read, [pooled.clone(), feature_map][: 1 + with_maps]

    _check(cache, encoder, keys, lambda places: (batch.images for batch in batches(places)))
    identities = [encoder.identity, (*encoder.identity, network.map_shape)][: 1 + with_maps]
    return ImageFeatures(*cache.filled(identities, keys, compute, "images"))


def image_tokens(
    cache: FeatureCache,
    network: Network,
    view: Preprocessing,
    keys: Sequence[int],
    batches: Batches,
) -> ImageTokens:
    """The cached outputs of a network's stem."""
    encoder = StemEncoder(cache, network, view)

    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Sequence[Tensor]]]:
        return ((batch.read, encoder(batch.images)) for batch in batches(places) if batch.read)

    _check(cache, encoder, keys, lambda places: (batch.images for batch in batches(places)))
    return ImageTokens(*cache.filled([encoder.identity], keys, compute, "images"))


def text_features(cache: FeatureCache, network: Network, texts: Iterable[str]) -> TextFeatures:
    """The cached outputs of a network's published text tower."""
    encoder = TextTowerEncoder(cache, network)
    # By length, so that a batch has little padding.
    distinct = sorted(set(texts), key=lambda text: (len(text), text))
    keys = list(map(_text_key, distinct))

    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Sequence[Tensor]]]:
        for chunk in batched(places, _TEXTS_AT_A_TIME):
            yield chunk, [encoder([distinct[place] for place in chunk]).clone()]

    def sample(places: list[int]) -> list[Tensor]:
        """Filled up, or each of the first few queries would wait for a check of its own."""
        return [encoder.ids([*(distinct[at] for at in places), *SHORT_TEXTS][:FIRST_CHECK])]

    _check(cache, encoder, keys, sample)
    return TextFeatures(*cache.filled([encoder.identity], keys, compute, "texts"))


def _check(
    cache: FeatureCache,
    encoder: TowerEncoder,
    keys: Sequence[int],
    inputs_at: Callable[[list[int]], Iterable[Tensor]],
) -> None:
    if encoder.is_in_low_precision:
        known = cache.table(encoder.identity)
        encoder.check([place for place, key in enumerate(keys) if key not in known], inputs_at)


def _text_key(text: str) -> int:
    return content_digest(text.encode(errors="surrogatepass")) >> 1
