"""95% percentile intervals, from resampling the scored images."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capsight.data.audit.neighbours import merged

Weights = NDArray[np.int64]


def with_interval(
    name: str,
    statistic: Callable[[Weights], float],
    images: int,
    draws: int = 1000,
    is_biased: bool = False,
) -> dict[str, float]:
    """`statistic` takes how often each image was drawn.

    Resampling raises the average precision of rare classes, so such a share's interval is moved
    back onto its value.
    """
    random = np.random.default_rng(0)
    counts = (
        np.bincount(random.integers(images, size=images), minlength=images) for _ in range(draws)
    )
    drawn, value = [statistic(count) for count in counts], statistic(np.ones(images, np.int64))
    low, middle, high = np.nanquantile(drawn, [0.025, 0.5, 0.975])
    if is_biased:
        low, high = np.clip([low + value - middle, high + value - middle], 0, 1)
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}


class SampleMean(float):
    """A metric that is a weighted mean over the scored images, and keeps each image's score."""

    scores: NDArray[np.float64]
    weights: NDArray[np.float64]
    clusters: NDArray[Any]
    """Labels that images share if the metric itself ties their scores together."""

    @classmethod
    def of(
        cls, scores: ArrayLike, weights: ArrayLike | None = None, clusters: ArrayLike | None = None
    ) -> Self:
        each = np.asarray(scores, np.float64)
        shares = np.ones(len(each)) if weights is None else np.asarray(weights, np.float64)
        mean = cls((each * shares).sum() / shares.sum())
        mean.scores, mean.weights = each, shares
        mean.clusters = np.arange(len(each)) if clusters is None else np.asarray(clusters)
        return mean

    def with_interval(self, name: str, groups: NDArray[Any] | None = None) -> dict[str, float]:
        """The metric and its interval, for which the images of a group are drawn together."""
        labels = self.clusters if groups is None else merged(self.clusters, groups)
        places = np.unique(labels, return_inverse=True)[1]
        sums, sizes = (np.bincount(places, v) for v in (self.scores * self.weights, self.weights))
        ends = with_interval(name, lambda drawn: float(sums @ drawn / (sizes @ drawn)), len(sums))
        return ends | {name: self}


def mean_with_interval(
    name: str, scores: ArrayLike, weights: ArrayLike | None = None
) -> dict[str, float]:
    """A metric from each scored image's score, in their order."""
    return SampleMean.of(scores, weights).with_interval(name)
