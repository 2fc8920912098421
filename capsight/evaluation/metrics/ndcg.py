"""nDCG@10 of text-to-image search, where every image with the query's caption is relevant."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from capsight.evaluation.metrics.bootstrap import SampleMean

DEPTH = 10
_SHARED_ENOUGH, _SCORES_AT_A_TIME = 0.25, 2**22


def shared_caption_ndcg(
    texts: Sequence[str], owners: Tensor, score: Callable[[Tensor], Tensor]
) -> dict[str, float]:
    """The mean over distinct captions. Empty unless many captions belong to several images.

    `owners` is each text's image, and `score` gives (texts, images) for some texts' places.
    """
    spellings = np.array([" ".join(text.casefold().split()).rstrip(" .") for text in texts], object)
    _, first, queries = np.unique(spellings, return_index=True, return_inverse=True)
    query, image = np.unique(np.stack([queries, owners.numpy()]), axis=1)
    relevant, images = np.bincount(query), image.max() + 1
    if np.mean(relevant[query] > 1) < _SHARED_ENOUGH:
        return {}
    gains, step = [], max(1, _SCORES_AT_A_TIME // images)
    for start in range(0, len(first), step):
        scores = score(torch.from_numpy(first[start : start + step]))
        is_relevant, pairs = torch.zeros_like(scores), (query >= start) & (query < start + step)
        is_relevant[query[pairs] - start, image[pairs]] = 1
        gains.append(_discounted_gain(scores, is_relevant))
    ndcg = torch.cat(gains).numpy() / _discounts().cumsum(0).numpy()[relevant.clip(max=DEPTH) - 1]
    # A query's score is shared out among its images, which are then resampled together.
    shares = 1 / relevant[query]
    weights, sums = (np.bincount(image, values) for values in (shares, shares * ndcg[query]))
    first_captions = queries[np.unique(owners.numpy(), return_index=True)[1]]
    return SampleMean.of(sums / weights, weights, first_captions).with_interval("ndcg10")


def _discounts() -> Tensor:
    return 1 / torch.arange(2, DEPTH + 2, dtype=torch.float64).log2()


def _discounted_gain(scores: Tensor, is_relevant: Tensor) -> Tensor:
    """Tied images share their relevance, which gives the mean over every order of them."""
    best = scores.topk(min(DEPTH, scores.shape[1]), dim=1).values
    gain = torch.zeros(len(scores), dtype=torch.float64)
    for at_rank, discount in zip(best.T, _discounts(), strict=False):
        is_tied = scores == at_rank[:, None]
        gain += discount * (is_relevant * is_tied).sum(dim=1) / is_tied.sum(dim=1).clamp(min=1)
    return gain
