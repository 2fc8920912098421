"""A split's features, through the cache: one pass, shared by all tasks that need them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from capsight.data.transforms.preprocessing import Preprocessing
from capsight.evaluation.context import EvalContext, Part
from capsight.inference.bundle import Bundle
from capsight.models.backbones.base import Features
from capsight.models.backbones.stem import StemTokens
from capsight.models.hardware import each_tensor, to_device
from capsight.training.loading.frozen_features import row_features
from capsight.utils.batching import batched


def feature_batches(
    bundle: Bundle, view: Preprocessing, part: Part, context: EvalContext, for_heads: bool = False
) -> Iterator[tuple[Sequence[int], Features]]:
    """This rank's share of the rows, in order, with their features on the host."""
    network, rows = bundle.network.place(context.hardware.device).eval(), context.rank_rows(part)
    size, device = context.batch_size(part), context.hardware.device
    cached = row_features(
        context.features, network, view, part.shards, rows, size, device, for_heads
    )
    for chunk in batched(rows, size):
        found = cached.of(list(map(part.shards.image_key, chunk)))
        if isinstance(found, StemTokens):
            with torch.no_grad():
                found = each_tensor(network.features(to_device(found, device)), Tensor.cpu)
        yield chunk, found


def embedding_batches(bundle: Bundle, part: Part, context: EvalContext) -> Iterator[Tensor]:
    """This rank's share of the images' embeddings, in order, on the host."""
    for _, features in feature_batches(bundle, bundle.preprocessing, part, context):
        yield bundle.family.encode_image(features.pooled).cpu()


def labelled_features(
    bundle: Bundle, part: Part, context: EvalContext
) -> tuple[Tensor, list[list[int]]]:
    """All the part's pooled features, on the network's device, and its labels. For one rank."""
    batches = feature_batches(bundle, bundle.preprocessing, part, context)
    pooled = torch.cat([features.pooled for _, features in batches])
    return pooled.to(context.hardware.device), part.labels()
