"""How often the verdict calls a model better, by simulation, beside unpaired intervals.

python benchmarks/verdicts.py
"""

import numpy as np
from scipy.stats import norm

from capsight.evaluation.metrics.bootstrap import SampleMean
from capsight.evaluation.metrics.paired import paired_difference

TRIALS, ACCURACY = 400, 0.7
# The shares of an image's difficulty: both models', its group's for one model, and its alone.
SHARED, OF_GROUP, ALONE = np.sqrt([0.9, 0.05, 0.05])


def called_better(groups: int, size: int, gain: float) -> tuple[float, float]:
    """The shares of trials for the paired interval, and for two intervals that do not overlap."""
    random, paired, unpaired = np.random.default_rng(0), 0, 0
    for seed in range(TRIALS):
        labels = np.repeat(np.arange(groups), random.integers(1, 2 * size, groups))
        shared = random.normal(size=groups)[labels] + random.normal(size=len(labels))
        old, new = (
            SHARED * shared / 2**0.5
            + OF_GROUP * random.normal(size=groups)[labels]
            + ALONE * random.normal(size=len(labels))
            < norm.ppf(accuracy)
            for accuracy in (ACCURACY, ACCURACY + gain)
        )
        found = paired_difference(1.0 * new - old, np.ones(len(labels)), labels, seed=seed)
        paired += found.outcome == "better"
        # Intervals are slow to draw, and cannot lie apart unless the new score is higher.
        if found.mean > 0:
            before, after = (SampleMean.of(hits).with_interval("top1") for hits in (old, new))
            unpaired += after["top1_low"] > before["top1_high"]
    return paired / TRIALS, unpaired / TRIALS


if __name__ == "__main__":
    for groups, size in ((10, 10), (60, 5), (300, 1), (1000, 1)):
        for gain in (0, 0.05):
            print(
                f"{groups} groups of about {size}, a gain of {gain}:",
                called_better(groups, size, gain),
                flush=True,
            )
