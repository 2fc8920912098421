"""Recall at 1, 5 and 10 in both directions, by Karpathy and Fei-Fei's protocol.

Every caption is a query and a candidate, and is right for its own image alone, even where another
image has the same words. An image is found by the best of its captions.
"""

import numpy as np
import torch
from torch import Tensor

from capsight.evaluation.metrics.bootstrap import mean_with_interval

RANKS = (1, 5, 10)
_SCORES_AT_A_TIME = 2**24


def chance_of_hits(scores: Tensor, is_match: Tensor) -> Tensor:
    """(queries, ranks), from (queries, candidates).

    The published scripts leave ties to the sort. This is their mean over every order of the tied.
    """
    best = scores.masked_fill(~is_match, -torch.inf).amax(dim=1, keepdim=True)
    ahead, is_tied = (scores > best).sum(dim=1, keepdim=True), scores == best
    tied, wrong = (flags.sum(dim=1, keepdim=True) for flags in (is_tied, is_tied & ~is_match))
    # The chance that each further place goes to a wrong one, given that those before it did.
    drawn = torch.arange(max(RANKS)) - ahead
    misses = ((wrong - drawn).clamp(min=0).double() / (tied - drawn).clamp(min=1)).masked_fill(
        drawn < 0, 1
    )
    return 1 - misses.cumprod(dim=1)[:, [rank - 1 for rank in RANKS]]


def embedding_recalls(images: Tensor, texts: Tensor, owners: Tensor) -> dict[str, float]:
    """Recalls from unit vectors, and each caption's image."""
    ids = torch.arange(len(images))
    return summary(_hits(images, texts, ids, owners), _hits(texts, images, owners, ids), owners)


def _hits(queries: Tensor, candidates: Tensor, query_ids: Tensor, ids: Tensor) -> Tensor:
    # Equal candidates are scored once, so that rounding cannot break their tie.
    distinct, places = candidates.unique(dim=0, return_inverse=True)
    size = max(1, _SCORES_AT_A_TIME // len(candidates))
    blocks = zip(queries.split(size), query_ids.split(size), strict=True)
    return torch.cat(
        [
            chance_of_hits((rows @ distinct.T)[:, places], row_ids[:, None] == ids)
            for rows, row_ids in blocks
        ]
    )


def summary(by_image: Tensor, by_text: Tensor, owners: Tensor) -> dict[str, float]:
    """The recall metrics, from each query's hits at each rank."""
    captions = np.bincount(owners)
    of_captions = np.stack([np.bincount(owners, hits.double()) for hits in by_text.T], axis=1)
    metrics = {"images": float(len(by_image))}
    for rank, hits in zip(RANKS, by_image.T, strict=True):
        metrics |= mean_with_interval(f"image_to_text_r{rank}", hits.numpy())
    for rank, sums in zip(RANKS, of_captions.T, strict=True):
        metrics |= mean_with_interval(f"text_to_image_r{rank}", sums / captions, captions)
    # An image's part of the mean: how it was found, and how its captions found it.
    each = by_image.double().mean(dim=1).numpy() + of_captions.mean(axis=1) / captions.mean()
    return mean_with_interval("mean_recall", each / 2) | metrics
