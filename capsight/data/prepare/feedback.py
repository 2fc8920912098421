"""Searchers' feedback as captions. Only training images take any, so no score is flattered."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from capsight.data.prepare.corrections import FEEDBACK, Correction
from capsight.data.prepare.division import Division
from capsight.data.prepare.splits import TRAIN
from capsight.utils.terminal import Report


def captions_after_feedback(
    division: Division, corrections: Sequence[Correction], report: Report
) -> dict[int, list[str]]:
    """Captions by row: `right` adds the query as a caption, and `wrong` removes it."""
    packed, votes = division.packed, [found for found in corrections if found.action in FEEDBACK]
    if not votes or packed.images.kind != "captions":
        return {}
    rows = {
        name: row
        for row in np.flatnonzero(division.splits == TRAIN).tolist()
        for name in (packed.images.value(row, "key"), packed.id(row))
    }
    names = {packed.images.value(row, "key") for row in range(len(packed))}
    names |= set(map(packed.id, range(len(packed))))
    by_row = defaultdict[int, dict[str, Correction]](dict)
    for vote in votes:
        # An index names an image by its path, of which a dataset may give only the end.
        parts = vote.id.split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        if (name := next((end for end in ends if end in names), None)) in rows:
            by_row[rows[name]][vote.value.casefold()] = vote
    report(
        f"{sum(map(len, by_row.values())):,} of {len(votes):,} lines of feedback are on training "
        "images, and only those are used."
    )
    changed = {}
    for row, last in by_row.items():
        before = packed.images.value(row, "captions")
        is_wrong = {text for text, vote in last.items() if vote.action == "wrong"}
        known = {text.casefold() for text in before} | is_wrong
        kept = [text for text in before if text.casefold() not in is_wrong]
        changed[row] = [
            *kept,
            *(v.value for text, v in last.items() if text not in known),
        ] or before
    return changed
