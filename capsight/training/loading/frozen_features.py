"""One pass of the frozen towers over a split, after which only their features are read."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from capsight.config.sections.images import EvalTransform, ImagesConfig
from capsight.config.sections.runtime import RuntimeConfig
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.text.normalization import mirror_caption
from capsight.data.transforms.preprocessing import Preprocessing, stack_pixels
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import (
    ImageFeatures,
    TextFeatures,
    bytes_per_image,
    image_features,
    text_features,
)
from capsight.models.network import Network
from capsight.training.distributed.world import World, wait_for_all
from capsight.training.loading.data_loader import choose_workers, prefetch
from capsight.utils.process import tune_allocator


class Frozen(NamedTuple):
    images: ImageFeatures | None = None
    texts: TextFeatures | None = None


def fixed_view(config: ImagesConfig, own: Preprocessing) -> Preprocessing | None:
    """How training sees an image, if that is the same each time."""
    if config.start_resolution or set(config.train_transforms) - set(get_args(EvalTransform)):
        return None
    if config.train_transforms == config.eval_transforms:
        return own
    return own.model_copy(update={"transforms": config.train_transforms})


def pixel_batches(
    shards: Shards,
    rows: Sequence[int],
    view: Preprocessing,
    size: int,
    workers: int | None,
    device: torch.device,
) -> Iterator[tuple[Sequence[int], Tensor]]:
    """The rows, in order, with their normalised images on the device."""
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    load = partial(_pixels, shards.seen_with(view.pixel_range), view, batches)
    loaded = prefetch(load, range(len(batches)), choose_workers(workers, device), device)
    for own, pixels in zip(batches, loaded, strict=True):
        yield own, view.normalize(pixels, device)


def _pixels(
    shards: Shards, view: Preprocessing, batches: list[Sequence[int]], batch: int
) -> Tensor:
    return stack_pixels([view.resize(shards.image(row)) for row in batches[batch]])


def row_features(
    cache: FeatureCache,
    network: Network,
    view: Preprocessing,
    shards: Shards,
    rows: Sequence[int],
    load: Callable[[Sequence[int]], Iterator[tuple[Sequence[int], Tensor]]],
    with_maps: bool = False,
) -> ImageFeatures:
    """`load` is `pixel_batches`, for the rows that the cache lacks."""
    places = {row: place for place, row in enumerate(rows)}

    def batches(missing: list[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        for own, images in load([rows[place] for place in missing]):
            yield [places[row] for row in own], images

    # The data's own range decides the pixels where the model has none, so it is in the cache's key.
    view = view.model_copy(update={"pixel_range": view.pixel_range or shards.pixel_range})
    return image_features(
        cache, network, view, list(map(shards.image_key, rows)), batches, with_maps
    )


def frozen_features(
    bundle: Bundle,
    stream: ExampleStream,
    cache: FeatureCache,
    runtime: RuntimeConfig,
    device: torch.device,
    world: World,
) -> Frozen:
    """Of the training split, as far as the towers are frozen and the cache has room."""
    network, model = bundle.network.place(device).eval(), bundle.network.architecture.model
    view = fixed_view(stream.config, bundle.preprocessing) if model.backbone.frozen else None
    tower = network.towers.text if model.contrastive.text_tower.frozen else None
    if not ((view or tower) and runtime.feature_cache_gb):
        return Frozen()
    shards, rows = stream.images, stream.rows()
    texts = {text for row in rows for text in shards.value(row, "captions")} if tower else set()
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
        images = None
        if view:
            load = partial(
                pixel_batches,
                shards,
                view=view,
                size=runtime.eval_batch_size,
                workers=runtime.workers,
                device=device,
            )
            images = row_features(
                cache, network, view, shards, rows, load, network.objective.reads_map
            )
        return Frozen(images, text_features(cache, tower, texts) if tower else None)

    if world.world_size > 1:
        of(rows[world.rank :: world.world_size], sorted(texts)[world.rank :: world.world_size])
        wait_for_all(world)  # Then each finds the others' shares on disk.
    return of(rows, list(texts))
