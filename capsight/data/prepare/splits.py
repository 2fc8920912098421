"""Gives every dataset the splits that training needs, making those that it lacks."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from capsight.data.digests import content_digest
from capsight.data.images import has_image_suffix
from capsight.data.io.split_names import SPLITS, Split
from capsight.data.samples import Problem, Record, Sample, Source, stable_fraction
from capsight.data.text.normalization import valid_text
from capsight.utils.signed_urls import without_token

_SMALL_DATASET = 200
_SAMPLES_IN_A_TRIAL = 20_000


def with_splits(source: Source, share: float, keep_test: bool = False) -> Source:
    """Captions get train and val. Labels get a test split too, on which nothing is chosen."""
    is_labelled = source.kind != "captions"
    roles: dict[Split, Split] = {split: split for split in source.splits}
    if "train" not in roles:
        # A lone file is all the data there is, whatever it is called.
        roles["val" if "val" in roles else "test"] = "train"
    elif is_labelled and "val" in roles and "test" not in roles:
        roles["val"] = "test"  # As with ImageNet and COCO, whose results are given on `val`.
    needed: list[Split] = ["val", "test"] if is_labelled else ["val"]
    # Then its test images are those that a model of its captions was not trained on.
    order = needed[::-1] if source.is_captioned_too else needed
    made = [split for split in order if split not in roles.values()]
    kept: set[Split] = {"train", *needed, *(roles.values() if keep_test else ())}
    share = min(share, 1 / 3) if len(made) > 1 else share

    def placed(record: Record) -> Record:
        if not isinstance(record, Sample):
            return record
        split = roles.get(record.split, record.split)
        if split == "train" and made and (place := int(_fraction(record) / share)) < len(made):
            split = made[place]
        return record._replace(split=split)

    def records() -> Iterator[Record]:
        rest = (
            r for r in map(placed, source.records()) if isinstance(r, Problem) or r.split in kept
        )
        first = list(islice(rest, _SMALL_DATASET))
        return chain(_none_empty(first, made) if len(first) < _SMALL_DATASET else first, rest)

    notes = source.notes | {"splits": _described(roles, made, share)}
    return replace(source, records=records, splits=frozenset(kept), notes=notes)


def _described(roles: dict[Split, Split], made: list[Split], share: float) -> str:
    given = [
        split if roles[split] == split else f"{split} (used as {roles[split]})"
        for split in SPLITS
        if split in roles
    ]
    said = "the data gives none" if given == ["train"] else f"the data gives {', '.join(given)}"
    held_out = (
        f"; {share:.0%} of the training images are held out for {' and as many for '.join(made)}"
    )
    return said + held_out * bool(made)


def _fraction(sample: Sample) -> float:
    """An image's draw for the split.

    It goes by the image alone, so that it keeps its split as the dataset grows.

    Names inside archives and Parquet files repeat from shard to shard, so there content decides.
    """
    if isinstance(sample.image, bytes):
        return content_digest(sample.image) / 2**64
    is_named_by_path = "?" in sample.key and has_image_suffix(sample.key.partition("?")[0])
    return stable_fraction(without_token(sample.key) if is_named_by_path else sample.key)


def _none_empty(records: list[Record], made: list[Split]) -> list[Record]:
    """Among a handful of images, the hash may leave a split with none."""
    shared: list[Split] = [*made, "train"]
    for split in shared:
        members: dict[Split, list[tuple[float, int, Sample]]] = {name: [] for name in shared}
        for place, record in enumerate(records):
            if isinstance(record, Sample) and record.split in members:
                members[record.split].append((_fraction(record), place, record))
        largest = max(members.values(), key=len)
        if not members[split] and len(largest) > 1:
            _, place, sample = min(largest)
            records[place] = sample._replace(split=split)
    return records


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
