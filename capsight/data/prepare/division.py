"""Puts each image in a split. Related images stay together, and copies stay in one split."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from capsight.data.audit.neighbours import members_by_label, merged
from capsight.data.io.split_names import SPLITS
from capsight.data.prepare.corrections import Correction
from capsight.data.prepare.packed import PackedDataset
from capsight.data.prepare.splits import NO_SPLIT, TEST, TRAIN, VAL, SplitNumbers, SplitPlan
from capsight.data.records import write_records
from capsight.data.samples import Problem
from capsight.utils.vectors import Rows

_SETTINGS = "splitting"


@dataclass(frozen=True)
class Division:
    packed: PackedDataset
    plan: SplitPlan
    groups: Rows
    wanted: SplitNumbers
    """Each row's split, before copies were left out."""
    splits: SplitNumbers
    kept: Rows
    """The rows of the groups that an earlier preparation kept from changing split."""

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: int((self.splits == SPLITS.index(name)).sum()) for name in SPLITS}
        return {name: size for name, size in sizes.items() if size or name in self.plan.names}

    @property
    def left_out(self) -> Rows:
        return np.flatnonzero(self.splits != self.wanted)

    def problems(self) -> Iterator[Problem]:
        images, copies = self.packed.images, self.packed.copies
        shared = np.flatnonzero(np.isin(copies, copies[self.left_out]) & (self.splits != NO_SPLIT))
        originals = dict(zip(copies[shared].tolist(), shared.tolist(), strict=True))
        for row in self.left_out.tolist():
            copy, original = (
                f"{images.value(at, 'key')} in the {SPLITS[self.wanted[at]]} split"
                for at in (row, originals[copies[row]])
            )
            yield Problem(copy, f"a copy of {original}, and so left out", loses_image=False)

    def as_corrections(self) -> list[Correction]:
        """What makes a preparation that knows no earlier one give these splits too."""
        name = self.packed.images.value
        return [
            Correction(name(row, "key"), "split", SPLITS[self.wanted[row]])
            for row in self.kept.tolist()
        ]

    def write_records(self, path: Path) -> None:
        images, facts, stated = self.packed.images, self.packed.facts, self.packed.stated.clip(-1)

        def rows() -> Iterator[dict[str, Any]]:
            for row in np.flatnonzero(self.splits != NO_SPLIT).tolist():
                yield {
                    "image": images.value(row, "key"),
                    "id": facts.value(row, "record_id"),
                    "columns": facts.value(row, "columns"),
                    "split": SPLITS[self.splits[row]],
                    "digest": int(self.packed.digests[row]),
                    "group_hash": stated[row],
                }

        fields = {"split": pa.string(), "digest": pa.uint64(), "group_hash": pa.float64()}
        write_records(path, rows, fields, {_SETTINGS: _settings(self.packed, self.plan)})


def divide(
    packed: PackedDataset,
    plan: SplitPlan,
    corrections: Sequence[Correction] = (),
    earlier: pa.Table | None = None,
) -> Division:
    """`earlier` is the table of records of the last preparation, whose images keep their split."""
    roles = [SPLITS.index(plan.roles[name]) if name in plan.roles else NO_SPLIT for name in SPLITS]
    wanted = np.array(roles)[packed.given]
    pool = np.flatnonzero(wanted == TRAIN)
    groups = _groups(packed, pool, _named(packed, corrections, "regroup"))
    kept = pool[:0]
    if plan.made and len(pool):
        drawn = plan.divide(
            groups[pool], packed.fact("draw", float)[pool], packed.stated[pool] >= 0
        )
        wanted[pool] = _following(drawn, groups[pool], _earlier_splits(packed, plan, earlier)[pool])
        kept = pool[np.isin(groups[pool], groups[pool][wanted[pool] != drawn])]
    moved = np.full(len(packed), NO_SPLIT)
    for row, split in _named(packed, corrections, "split").items():
        moved[row] = SPLITS.index(split)
    wanted = np.where(moved == NO_SPLIT, wanted, moved)
    # Of a picture's copies, those in the split that judges most are the ones that stay.
    highest = np.full(packed.copies.max(initial=0) + 1, NO_SPLIT)
    np.maximum.at(highest, packed.copies, wanted)
    splits = np.where(plan.keeps_copies | (wanted == highest[packed.copies]), wanted, NO_SPLIT)
    # With too few images for three splits, validation judges, and the results say so.
    is_short = plan.made and "test" in plan.names and not {TRAIN, VAL, TEST} <= set(splits)
    if is_short and packed.images.kind == "captions":
        return divide(packed, plan.without_test(), corrections, earlier)
    return Division(packed, plan, groups, wanted, splits, kept)


def _named(packed: PackedDataset, corrections: Sequence[Correction], action: str) -> dict[int, str]:
    """The values of the corrections with this action, by row."""
    values = {found.id: found.value for found in corrections if found.action == action}
    return {
        row: values[name]
        for row in (range(len(packed)) if values else ())
        for name in (packed.id(row), packed.images.value(row, "key"))
        if name in values
    }


def _groups(packed: PackedDataset, pool: Rows, regrouped: dict[int, str]) -> Rows:
    similar = packed.similar.copy()
    similar[list(regrouped)] = -1 - np.arange(len(regrouped))  # The user knows better.
    groups = merged(packed.stated, packed.copies, similar)
    # Similar shots can chain a table's groups into one, which could not be divided.
    is_chained = 2 * np.bincount(groups[pool], minlength=1).max() > len(pool)
    return merged(packed.stated, packed.copies) if is_chained else groups


def _settings(packed: PackedDataset, plan: SplitPlan) -> str:
    return json.dumps([plan.roles, plan.made, plan.share, bool(packed.embed)])


def _earlier_splits(
    packed: PackedDataset, plan: SplitPlan, earlier: pa.Table | None
) -> SplitNumbers:
    """An image's earlier split counts while the settings and its stated group are the same."""
    known: dict[tuple[int, float], str] = {}
    if (
        earlier
        and earlier.schema.metadata.get(_SETTINGS.encode()) == _settings(packed, plan).encode()
    ):
        digests, groups, splits = (
            earlier[name].to_pylist() for name in ("digest", "group_hash", "split")
        )
        known = dict(zip(zip(digests, groups, strict=True), splits, strict=True))
    numbers: dict[str, int] = {name: SPLITS.index(name) for name in ("train", *plan.made)}
    images = zip(packed.digests.tolist(), packed.stated.clip(-1).tolist(), strict=True)
    found = np.array([numbers.get(known.get(image, ""), NO_SPLIT) for image in images], int)
    return np.where(packed.fact("is_blank", bool), NO_SPLIT, found)  # Their bytes tell none apart.


def _following(drawn: SplitNumbers, groups: Rows, earlier: SplitNumbers) -> SplitNumbers:
    """Earlier images keep their split, and new ones join the earlier ones of their group."""
    splits = drawn.copy()
    for rows in members_by_label(groups, 2).values():
        if len(known := earlier[rows][earlier[rows] != NO_SPLIT]):
            splits[rows] = np.bincount(known).argmax()
    splits = np.where(earlier == NO_SPLIT, splits, earlier)
    return splits if set(splits) == set(drawn) else drawn  # A split's images were all deleted.
