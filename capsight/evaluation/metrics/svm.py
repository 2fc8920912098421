"""The VOC07 protocol: a linear SVM for each class, scored by average precision."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import LinearSVC

from capsight.evaluation.metrics.bootstrap import Weights

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]
_FOLDS = 3


def average_precision(is_positive: Flags, scores: Floats) -> Callable[[Weights], float]:
    """Average precision as a function of how often each image counts. NaN if no positive does."""
    order = np.argsort(-scores, kind="stable")
    # Equal scores are one threshold, so that their order cannot matter.
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))

    def counting(weights: Weights) -> float:
        found = np.cumsum((weights * is_positive)[order])[ends]
        precision = found / np.maximum(1, np.cumsum(weights[order])[ends])
        return float(np.diff(found, prepend=0) @ precision / found[-1]) if found[-1] else np.nan

    return counting


def _scores(features: Floats, is_positive: Flags, cost: float, queries: Floats) -> Floats:
    svm = LinearSVC(C=cost, class_weight={True: 2, False: 1}, max_iter=2000, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return svm.fit(features, is_positive).decision_function(queries)


def fit_one_class(
    features: Floats, is_positive: Flags, costs: Sequence[float], queries: Floats
) -> tuple[Floats, float | None]:
    """The queries' scores, and the cost that was best over three folds of the training images."""
    rarer = min(is_positive.sum(), (~is_positive).sum())
    if not rarer:
        return np.zeros(len(queries), np.float32), None

    def folded(cost: float) -> float:
        total = 0.0
        for fit, check in StratifiedKFold(_FOLDS).split(features, is_positive):
            scores = _scores(features[fit], is_positive[fit], cost, features[check])
            total += average_precision(is_positive[check], scores)(np.ones(len(check), np.int64))
        return total

    cost = max(costs, key=folded) if rarer >= _FOLDS else sorted(costs)[len(costs) // 2]
    return _scores(features, is_positive, cost, queries), cost
