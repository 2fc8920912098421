"""What an audit finds in a packed dataset, as JSON and as the rows of its page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from capsight.data.audit.doubtful_captions import FEWEST_IMAGES, score_captions
from capsight.data.audit.neighbours import members_by_label
from capsight.data.audit.similar_shots import same_scene
from capsight.data.io.split_names import SPLITS
from capsight.data.prepare.packed import PackedDataset
from capsight.data.samples import Problem
from capsight.reporting.pages import fitted
from capsight.utils.vectors import Rows

_BLURRED_BELOW, _TINY_BELOW = 0.7, 64
_SHOWN, _SHOWN_OF_A_SET, _TILE_SIDE = 24, 6, 160


class Doubt(NamedTuple):
    row: int
    caption: str
    score: float
    is_doubtful: bool


class Leak(NamedTuple):
    row: int
    """A held-out image."""
    other: int
    """An image in an earlier one of the data's splits."""
    kind: str


@dataclass(frozen=True)
class Findings:
    packed: PackedDataset
    duplicates: list[Rows]
    doubts: list[Doubt]
    """Each image's worst caption, the worst first. Empty if captions were not scored."""
    leaks: list[Leak]
    poor: dict[int, str]
    unreadable: Sequence[Problem]

    @classmethod
    def of(cls, packed: PackedDataset, unreadable: Sequence[Problem]) -> "Findings":
        duplicates = sorted(members_by_label(packed.copies, 2).values(), key=lambda rows: rows[0])
        return cls(packed, duplicates, _doubts(packed), _leaks(packed), _poor(packed), unreadable)

    def as_json(self, with_sound_captions: bool = True) -> dict[str, Any]:
        name, given = self.packed.id, self.packed.given
        return {
            "images": len(self.packed),
            "duplicates": [list(map(name, rows.tolist())) for rows in self.duplicates],
            "doubtful_captions": [
                {"id": name(row), "score": round(score, 4), "caption": text, "is_doubtful": flag}
                for row, text, score, flag in self.doubts
                if flag or with_sound_captions
            ],
            "leaks": [
                {
                    "id": name(row),
                    "split": SPLITS[given[row]],
                    "kind": kind,
                    "other_id": name(other),
                    "other_split": SPLITS[given[other]],
                }
                for row, other, kind in self.leaks
            ],
            "unusable": [
                *({"id": name(row), "reason": reason} for row, reason in self.poor.items()),
                *({"id": p.id or p.origin, "reason": p.cause} for p in self.unreadable),
            ],
            "captions_were_scored": bool(self.doubts),
        }

    def for_page(self) -> dict[str, Any]:
        """The values of the template `audit_findings`."""

        def tile(row: int, note: str = "") -> dict[str, Any]:
            images, row = self.packed.images, int(row)
            text = note or images.description(row)
            name = f"{self.packed.id(row)}, in {SPLITS[self.packed.given[row]]}"
            return {"image": fitted(images.image(row), _TILE_SIDE), "name": name, "text": text}

        doubtful = [doubt for doubt in self.doubts if doubt.is_doubtful]
        return {
            "found": self.as_json(with_sound_captions=False),
            "doubtful": [tile(doubt.row, doubt.caption) for doubt in doubtful[: 2 * _SHOWN]],
            "duplicates": [
                list(map(tile, rows[:_SHOWN_OF_A_SET])) for rows in self.duplicates[:_SHOWN]
            ],
            "leaks": [[tile(row, kind), tile(other)] for row, other, kind in self.leaks[:_SHOWN]],
            "poor": [tile(row, reason) for row, reason in list(self.poor.items())[: 2 * _SHOWN]],
            "unreadable": self.unreadable[: 2 * _SHOWN],
        }


def _doubts(packed: PackedDataset) -> list[Doubt]:
    if packed.images.kind != "captions" or len(packed) < FEWEST_IMAGES or packed.features is None:
        return []
    captions = [texts for shard in packed.images.column_by_shard("captions") for texts in shard]
    texts = [text for of_image in captions for text in of_image]
    images = np.repeat(np.arange(len(packed)), list(map(len, captions)))
    doubt, is_doubtful = score_captions(packed.features, texts, images, packed.copies)
    order = np.argsort(-doubt, kind="stable")
    worst = order[np.sort(np.unique(images[order], return_index=True)[1])]
    return [
        Doubt(int(images[at]), texts[at], float(doubt[at]), bool(is_doubtful[at])) for at in worst
    ]


def _leaks(packed: PackedDataset) -> list[Leak]:
    """The images that the data's own splits hold out in vain, each by its plainest cause."""
    found: dict[int, Leak] = {}
    groups = np.unique(packed.stated, return_inverse=True)[1]
    causes = {"copy": packed.copies, "same group": groups}
    for kind, labels in causes.items():
        for rows in members_by_label(labels, 2).values():
            for row in rows[packed.given[rows] > packed.given[rows[0]]].tolist():
                found.setdefault(row, Leak(row, int(rows[0]), kind))
    if packed.features is not None:
        for row, other in same_scene(packed.features, packed.given > packed.given[0]).items():
            found.setdefault(row, Leak(row, other, "similar shot"))
    return list(found.values())


def _poor(packed: PackedDataset) -> dict[int, str]:
    def sides() -> Iterator[Any]:
        for batch in packed.images.batches():
            yield np.minimum(batch["width"].to_numpy(), batch["height"].to_numpy())

    shorter = np.concatenate(list(sides()))
    reasons = {
        "blank": packed.fact("is_blank", bool),
        # Among thumbnails, such as CIFAR's, none is the odd one.
        "tiny": shorter < min(_TINY_BELOW, np.median(shorter) / 2),
        "blurred": packed.fact("sharpness", float) < _BLURRED_BELOW,
    }
    found: dict[int, str] = {}
    for reason, flags in reasons.items():
        found = dict.fromkeys(np.flatnonzero(flags).tolist(), reason) | found
    return dict(sorted(found.items()))
