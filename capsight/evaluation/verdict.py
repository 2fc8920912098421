"""Whether one model is better than another on the same images: overall, and by slice."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from capsight.config.metrics import Metric
from capsight.data.audit.neighbours import in_unflagged_group
from capsight.evaluation.metrics.paired import ALPHA, Difference, paired_difference
from capsight.evaluation.scoring import ImageScores
from capsight.evaluation.slices import slices_of

Verdict = dict[str, Any]
"""The JSON of one comparison, as the page Evaluation describes it."""
Records = Mapping[int, Mapping[str, Any]]
"""The `id` and `columns` of images, by their digest."""

_SLICES_SHOWN, _EXAMPLES = 5, 5
_WORTH_SETTLING = 0.02
"""The share of a score below which a difference is not worth more images."""


def verdict(
    ours: ImageScores,
    theirs: ImageScores,
    metric: Metric,
    records: Records,
    excluded: Collection[int] = (),
) -> Verdict:
    """Compares on the images that are not `excluded`, nor in a group with one that is."""
    groups = np.array(ours.groups)
    is_excluded = [digest in excluded for digest in ours.digests]
    rows = np.flatnonzero(in_unflagged_group(groups, is_excluded))
    found: Verdict = {"against": theirs.model, "split": ours.split, "metric": ours.metric}
    found |= {"images": len(rows), "trained_on": len(groups) - len(rows)}
    if not len(rows):
        return found | dict.fromkeys(("difference", "low", "high")) | {"outcome": "cannot tell"}
    new, old, weights = (np.array(v)[rows] for v in (ours.scores, theirs.scores, ours.weights))
    sign, groups = 1 if metric.better == "higher" else -1, groups[rows]
    gains = sign * (new - old)
    overall = paired_difference(gains, weights, groups)
    score, other = (float(np.average(scores, weights=weights)) for scores in (new, old))
    growth = overall.outcome == "cannot tell" and overall.growth_to_settle(
        _WORTH_SETTLING * abs(other)
    )
    known = [records.get(ours.digests[row], {}) for row in rows]
    parts = slices_of([record.get("columns") or {} for record in known])
    tested = [
        (
            part,
            paired_difference(
                gains[part.rows], weights[part.rows], groups[part.rows], ALPHA / len(parts)
            ),
        )
        for part in parts
    ]
    tested.sort(key=lambda pair: (pair[1].outcome != "worse", pair[1].mean))
    shown = max(_SLICES_SHOWN, sum(difference.outcome == "worse" for _, difference in tested))
    return (
        found
        | _described(overall, sign)
        | {
            "score": score,
            "other_score": other,
            "images_to_settle": _images_to_settle(len(rows), growth) if growth else None,
            "slices_tested": len(parts),
            "worst_slices": [
                {"column": part.column, "value": part.value, "images": len(part.rows)}
                | _described(difference, sign)
                for part, difference in tested[:shown]
            ],
            "got_worse": [
                {
                    "id": known[at].get("id", ours.images[rows[at]]),
                    "image": ours.images[rows[at]],
                    "score": float(new[at]),
                    "other_score": float(old[at]),
                }
                for at in _worst_of_each_group(gains, groups.tolist())[:_EXAMPLES]
            ],
        }
    )


def _described(gain: Difference, sign: int) -> dict[str, Any]:
    """A difference as JSON, in the metric's direction. An unknown end is null."""
    low, high = (
        end if math.isfinite(end) else None for end in sorted([sign * gain.low, sign * gain.high])
    )
    return {
        "difference": sign * gain.mean,
        "low": low,
        "high": high,
        "outcome": gain.outcome,
        "groups": gain.groups,
    }


def _worst_of_each_group(gains: np.ndarray, groups: Sequence[int]) -> list[int]:
    worst: dict[int, int] = {}
    for row in np.argsort(gains, kind="stable")[: np.count_nonzero(gains < -1e-9)].tolist():
        worst.setdefault(groups[row], row)
    return list(worst.values())


def _images_to_settle(images: int, growth: float) -> int:
    """The images at hand if they are enough, or else a rough count: one digit, rounded up."""
    if growth <= 1:
        return images
    unit = 10 ** int(math.log10(growth * images))
    return int(math.ceil(growth * images / unit) * unit)
