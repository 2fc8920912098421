"""The paired interval of a mean difference, exact however few the groups are.

It inverts the sign-flip test (Hartigan, 1969): the means of random halves of the groups cut the
line into pieces that each hold the true difference equally often.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
_MOST_BLOCKS, _DRAWS_IN_A_TAIL, _FEWEST_DRAWS = 256, 20, 4000
# How much wider than the interval's half a difference must be, to be found four times in five.
_FOR_POWER = (1.96 + 0.84) / 1.96


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    """The ends are infinite where there are too few groups to tell anything."""
    groups: int

    @property
    def outcome(self) -> str:
        """The outcome in words, where higher is better."""
        return "better" if self.low > 0 else "worse" if self.high < 0 else "cannot tell"

    def growth_to_settle(self, smallest: float) -> float | None:
        """The factor on the images that would show this difference, or else the `smallest`."""
        wanted, half = max(abs(self.mean), smallest), (self.high - self.low) / 2
        return (_FOR_POWER * half / wanted) ** 2 if wanted and 0 < half < math.inf else None


def paired_difference(
    differences: NDArray[np.float64],
    weights: NDArray[np.float64],
    groups: NDArray[Any],
    alpha: float = ALPHA,
    seed: int = 0,
) -> Difference:
    random, places = np.random.default_rng(seed), np.unique(groups, return_inverse=True)[1]
    count = int(places.max()) + 1
    blocks = (random.permutation(count) % _MOST_BLOCKS)[places]
    sums, sizes = (np.bincount(blocks, values) for values in (differences * weights, weights))
    mean = float(sums.sum() / sizes.sum())
    if not differences.any():  # The two models are one, as far as these images go.
        return Difference(0.0, 0.0, 0.0, count)
    if 0.5**count >= alpha / 2:
        return Difference(mean, -math.inf, math.inf, count)
    draws = max(_FEWEST_DRAWS, math.ceil(2 * _DRAWS_IN_A_TAIL / alpha))
    halves = random.integers(2, size=(draws, len(sums)), dtype=np.uint8)
    is_empty = ~halves.any(axis=1)
    means = np.sort((halves[~is_empty] @ sums) / (halves[~is_empty] @ sizes))
    # An empty half lies in both tails.
    outside = max(0, int(alpha / 2 * draws) - int(is_empty.sum()) - 1)
    low, high = (round(float(means[place]), 12) for place in (outside, -1 - outside))
    return Difference(mean, low, high, count)
