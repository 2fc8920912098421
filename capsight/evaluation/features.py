"""A split's features, through the cache: one pass, shared by all tasks that need them."""

from collections.abc import Iterator, Sequence
from functools import partial

from capsight.data.transforms.preprocessing import Preprocessing
from capsight.evaluation.context import EvalContext, Part
from capsight.inference.bundle import Bundle
from capsight.models.backbones.base import Features
from capsight.training.loading.frozen_features import row_features


def feature_batches(
    bundle: Bundle, view: Preprocessing, part: Part, context: EvalContext, with_maps: bool = False
) -> Iterator[tuple[Sequence[int], Features]]:
    """This rank's share of the rows, in order, with their features on the host."""
    network, rows = bundle.network.place(context.hardware.device).eval(), context.rank_rows(part)
    load, size = partial(context.batches, part, view), context.batch_size(part)
    cached = row_features(context.features, network, view, part.shards, rows, load, with_maps)
    for start in range(0, len(rows), size):
        own = rows[start : start + size]
        yield own, cached.of(list(map(part.shards.image_key, own)))
