"""95% percentile intervals, from resampling the scored images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


def mean_with_interval(name: str, values: Sequence[float] | NDArray[Any]) -> dict[str, float]:
    each = np.asarray(values, np.float64)
    return with_interval(name, lambda counts: float((each * counts).mean()), len(each))
