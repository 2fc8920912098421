"""Decides which splits a dataset has and which it lacks, and puts each group of images in one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from capsight.config.sections.data import SourceConfig
from capsight.data.digests import content_digest
from capsight.data.images import has_image_suffix
from capsight.data.io.split_names import SPLITS, Split
from capsight.data.samples import Record, Sample, Source, stable_fraction
from capsight.utils.charsets import valid_text
from capsight.utils.signed_urls import without_token

SplitNumbers = NDArray[np.int64]
"""Each row's place in `SPLITS`, or `NO_SPLIT`."""
TRAIN, VAL, TEST, NO_SPLIT = 0, 1, 2, -1
_SAMPLES_IN_A_TRIAL = 20_000


@dataclass(frozen=True)
class SplitPlan:
    """Validation chooses weights, and the test split judges them."""

    roles: dict[Split, Split]
    """What each of the data's splits is used as. One that is not used is absent."""
    made: list[Split]
    """The splits that are taken out of the training images."""
    share: float
    keeps_copies: bool = False

    @classmethod
    def of(cls, source: Source, config: SourceConfig) -> "SplitPlan":
        is_labelled = source.kind != "captions"
        has_test = is_labelled or config.test_split
        roles: dict[Split, Split] = {split: split for split in SPLITS if split in source.splits}
        if "train" not in roles:
            # A lone file is all the data there is, whatever it is called.
            roles["val" if "val" in roles else "test"] = "train"
        elif has_test and "val" in roles and "test" not in roles:
            roles["val"] = "test"  # As with ImageNet and COCO, whose results are given on `val`.
        # A table's captions and its labels get one test split, which trains no model of either.
        needed: list[Split] = ["test", "val"] if has_test else ["val"]
        needed = needed[::-1] if is_labelled and not source.is_captioned_too else needed
        made = [split for split in needed if split not in roles.values()]
        roles = {given: role for given, role in roles.items() if role in ("train", *needed)}
        share = min(config.validation_share, 1 / 3 if len(made) > 1 else 1)
        return cls(roles, made, share, config.keep_copies)

    @property
    def names(self) -> set[Split]:
        """The splits of the prepared data."""
        return {*self.roles.values(), *self.made}

    def without_test(self) -> "SplitPlan":
        roles: dict[Split, Split] = {
            name: "val" if role == "test" else role for name, role in self.roles.items()
        }
        return replace(self, roles=roles, made=[] if "val" in roles.values() else ["val"])

    def __str__(self) -> str:
        given = [
            name if role == name else f"{name} (used as {role})"
            for name, role in self.roles.items()
        ]
        said = "the data gives none" if given == ["train"] else f"the data gives {', '.join(given)}"
        made = " and as many for ".join(self.made)
        return said + f"; {self.share:.0%} of the training images are held out for {made}" * bool(
            made
        )

    def split_of(self, drawn: float) -> Split:
        """The split of a training image, or of a group of them, with this draw."""
        place = int(drawn / self.share)
        return self.made[place] if place < len(self.made) else "train"

    def divide(
        self, groups: NDArray[np.int64], draws: NDArray[np.float64], is_stated: NDArray[np.bool_]
    ) -> SplitNumbers:
        """Splits for the training images. `is_stated`: the image's draw is its stated group's."""
        # A group takes one member's draw. That member is chosen by other digits, or large groups
        # would lean to one split.
        order = np.lexsort((draws * 2**20 % 1, ~is_stated, groups))
        _, first, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        drawn = draws[order[first]]
        numbers = np.array([SPLITS.index(self.split_of(value)) for value in drawn.tolist()], int)
        # One group must not be a whole held-out split.
        numbers[sizes > max(1, self.share * len(groups))] = TRAIN
        for split in map(SPLITS.index, [*self.made, "train"]):
            largest = np.flatnonzero(numbers == np.bincount(numbers, minlength=1).argmax())
            if split not in numbers and len(largest) > 1:  # Among a handful, the draws may miss it.
                numbers[largest[np.lexsort((drawn[largest], sizes[largest]))[0]]] = split
        return numbers[np.unique(groups, return_inverse=True)[1]]


def draw(sample: Sample) -> float:
    """A number in [0, 1) that decides an image's split, and stays as the dataset grows.

    Names inside archives and Parquet files repeat from shard to shard, so there content decides.
    """
    if sample.group:
        return stable_fraction(sample.group)
    if isinstance(sample.image, bytes):
        return content_digest(sample.image) / 2**64
    is_named_by_path = "?" in sample.key and has_image_suffix(sample.key.partition("?")[0])
    return stable_fraction(without_token(sample.key) if is_named_by_path else sample.key)


def used_by(plan: SplitPlan, source: Source) -> Source:
    """The source without a split that the plan does not use, whose images need not be read."""

    def records() -> Iterator[Record]:
        return (r for r in source.records() if not isinstance(r, Sample) or r.split in plan.roles)

    return replace(source, records=records, splits=frozenset(plan.roles))


def with_expected_splits(source: Source, config: SourceConfig) -> Source:
    """The source with the splits that it would get if no two images were alike, for estimates."""
    plan = SplitPlan.of(source, config)

    def records() -> Iterator[Record]:
        for record in source.records():
            if not isinstance(record, Sample):
                yield record
            elif role := plan.roles.get(record.split):
                yield record._replace(
                    split=plan.split_of(draw(record)) if role == "train" else role
                )

    return replace(source, records=records, notes=source.notes | {"splits": str(plan)})


def first_captions(source: Source) -> tuple[list[str], bool]:
    """The captions of the first training samples, and whether there are no more."""
    if source.kind != "captions":
        return [], True
    captions, count = [], 0
    for record in islice(source.records(), _SAMPLES_IN_A_TRIAL):
        count += 1
        if isinstance(record, Sample) and record.split == "train":
            captions += [valid_text(text) for text in record.captions if text.strip()]
    return captions, count < _SAMPLES_IN_A_TRIAL


def with_background(source: Source) -> Source:
    """Where an image has several labels, heads and detectors expect class 0 to be none of them."""
    if source.kind == "classes" or not source.classes:
        return source

    def shifted(record: Record) -> Record:
        if not isinstance(record, Sample):
            return record
        if objects := record.objects:
            objects = objects.copy()
            objects["instances"] = [{**i, "label": i["label"] + 1} for i in objects["instances"]]
            if "absent" in objects:
                objects["absent"] = [label + 1 for label in objects["absent"]]
                objects["incomplete"] = [label + 1 for label in objects["incomplete"]]
        return record._replace(labels=tuple(label + 1 for label in record.labels), objects=objects)

    return replace(
        source,
        records=lambda: map(shifted, source.records()),
        classes=["background", *source.classes],
        categories=[{}, *source.categories] if source.categories else [],
    )
