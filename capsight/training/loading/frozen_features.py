"""One pass of the frozen towers over a split, after which only their features are read."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, get_args

import torch

from capsight.config.sections.images import EvalTransform, ImagesConfig
from capsight.config.sections.runtime import RuntimeConfig
from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.text.normalization import mirror_caption
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import (
    ImageFeatures,
    ImageTokens,
    TextFeatures,
    bytes_per_image,
    image_features,
    image_tokens,
    text_features,
)
from capsight.inference.pixels import PixelBatch, pixel_batches
from capsight.models.network import Network
from capsight.training.distributed.world import World, wait_for_all
from capsight.utils.process import tune_allocator


class Frozen(NamedTuple):
    images: ImageFeatures | ImageTokens | None = None
    texts: TextFeatures | None = None


def fixed_view(config: ImagesConfig, preprocessing: Preprocessing) -> Preprocessing | None:
    """How training sees an image, if that is the same each time."""
    if config.start_resolution or set(config.train_transforms) - set(get_args(EvalTransform)):
        return None
    if config.train_transforms == config.eval_transforms:
        return preprocessing
    return preprocessing.model_copy(update={"transforms": config.train_transforms})


def shard_batches(
    shards: Shards,
    rows: Sequence[int],
    view: Preprocessing,
    size: int,
    device: torch.device,
    places: Iterable[int],
) -> Iterator[PixelBatch[int]]:
    """The images at these places among the rows. The places are their keys."""
    seen = shards.seen_with(view.pixel_range)
    return pixel_batches(places, lambda at: (at, seen.image(rows[at])), view, size, device)


def row_features(
    cache: FeatureCache,
    network: Network,
    view: Preprocessing,
    shards: Shards,
    rows: Sequence[int],
    batch_size: int,
    device: torch.device,
    for_heads: bool,
) -> ImageFeatures | ImageTokens:
    """What `Network.features` takes in place of these images. Tokens, while the cache has room."""
    batches = partial(shard_batches, shards, rows, view, batch_size, device)
    # The data's range decides the pixels where the model has none, so it is in the cache's key.
    view = view.model_copy(update={"pixel_range": view.pixel_range or shards.pixel_range})
    keys = list(map(shards.image_key, rows))
    if network.stem and cache.has_room_for(len(rows) * bytes_per_image(network)):
        return image_tokens(cache, network, view, keys, batches)
    return image_features(cache, network, view, keys, batches, for_heads)


def frozen_features(
    bundle: Bundle,
    stream: ExampleStream,
    cache: FeatureCache,
    runtime: RuntimeConfig,
    device: torch.device,
    world: World,
) -> Frozen:
    """The training split's features, as far as the towers are frozen and the cache has room."""
    network = bundle.network.place(device).eval()
    view = fixed_view(stream.config, bundle.preprocessing) if network.has_frozen_pass else None
    tower = network.frozen_text_tower
    if not ((view or tower) and runtime.feature_cache_gb):
        return Frozen()
    shards, rows = stream.images, stream.rows()
    texts = {text for row in rows for text in shards.value(row, "captions")} if tower else set()
    queries = {text for each in stream.short_queries.values() for text in each} if tower else set()
    texts |= queries | set(map(DEFAULT_TEMPLATE.format, queries))
    if "horizontal_flip" in stream.config.train_transforms:
        texts |= set(map(mirror_caption, texts))
    size = bool(view) * len(rows) * bytes_per_image(network) + 4 * len(texts) * (
        tower.width if tower else 0
    )
    if not cache.has_room_for(size):
        cache.report(
            f"warning: the frozen features take {size / 1e9:.3g} GB, so each epoch computes them "
            "again. Raise runtime.feature_cache_gb, or lower model.head.grid."
        )
        return Frozen()

    if view:
        tune_allocator()

    def of(rows: Sequence[int], texts: Sequence[str]) -> Frozen:
        size = runtime.eval_batch_size
        images = (
            row_features(cache, network, view, shards, rows, size, device, True) if view else None
        )
        return Frozen(images, text_features(cache, network, texts) if tower else None)

    if world.world_size > 1:
        of(rows[world.rank :: world.world_size], sorted(texts)[world.rank :: world.world_size])
        wait_for_all(world)  # Then each finds the others' shares on disk.
    return of(rows, list(texts))
