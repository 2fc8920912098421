"""What a reader is asked to read, and the conventions that readers share."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from capsight.config.base import Section
from capsight.config.sections.data import SourceConfig
from capsight.data.io.groups import Groups
from capsight.data.io.image_finder import ImageFinder
from capsight.data.io.locations import Location
from capsight.data.samples import Problem, Record, Sample, Source, Split
from capsight.errors import CapsightError

SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> Split | None:
    """The split in a name such as `captions_val2017`, but not in `festival`."""
    words = re.findall(r"[a-z]+|[A-Z]+(?![a-z])|[A-Z][a-z]+", name)
    found = {SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS}
    return next((split for split in ("train", "test", "val") if split in found), None)


def split_in_cell(cell: str, default: Split, origin: str) -> Split:
    split = split_named(cell) if cell else default
    if split is None:
        raise CapsightError(
            f"{origin}: the split is {cell[:40]!r}, not train, val or test. Correct it, or "
            "rename the column if it holds something else."
        )
    return split


def with_split_folders(root: Location, *others: str) -> list[Location]:
    """The folder, and those in it that are named for a split or listed here."""
    return [root, *(f for f in root.folders() if split_named(f.name) or f.name.lower() in others)]


@dataclass(frozen=True)
class Request:
    files: list[Location]
    root: Location
    """The folder that was given, or else the one that holds the first file."""
    config: SourceConfig
    settings: Any = None

    def split_of(self, file: Location) -> Split:
        in_folder = split_named(file.parent.name) if file.parent != self.root else None
        is_coco_val = file.stem.startswith(("captions", "instances")) and "val" in file.stem
        return in_folder or split_named(file.stem) or ("val" if is_coco_val else "train")

    def splits(self) -> frozenset[Split]:
        return frozenset(map(self.split_of, self.files))

    def finder(
        self, file: Location, subset: str = "", also: Iterable[Location] = ()
    ) -> ImageFinder:
        """For the images that `file` names. `subset` is the folder that they may be in."""
        if self.config.images:
            base = Location.of(self.config.images, self.root.base)
            return ImageFinder(
                base, [base / subset, base, base / "images" / subset, base / "images"]
            )
        is_set_apart = file.parent.name.lower() == "annotations"
        base = file.parent.parent if is_set_apart else file.parent
        places = [base / subset, base / "images" / subset] if subset else [base]
        return ImageFinder(base, [*places, base / "images", *also, base, self.root])


@dataclass(frozen=True)
class Reader:
    """A format. The registry holds these."""

    read: Callable[[Request], Source]
    Settings: type[Section] = Section
    """Its typed `data.settings`, which `Request.settings` gives."""
    recognizes: Callable[[Location], bool] = lambda _: False
    """Whether a file or folder is of a plug-in's format, when `data.format` is auto."""


class ByImage:
    """Rows that each name an image, joined into one sample per image."""

    def __init__(self, rows: Iterable[Record]) -> None:
        self._splits: set[Split] = set()
        self._groups = Groups(map(self._keyed, rows))

    @property
    def splits(self) -> frozenset[Split]:
        return frozenset(self._splits)

    def _keyed(self, row: Record) -> tuple[str, Record]:
        if isinstance(row, Problem):
            return row.origin, row
        self._splits.add(row.split)
        return f"{row.split} {row.image if isinstance(row.image, Location) else row.key}", row

    def __call__(self) -> Iterator[Record]:
        for _, rows in self._groups:
            yield from (row for row in rows if isinstance(row, Problem))
            if samples := [row for row in rows if isinstance(row, Sample)]:
                yield from joined(samples)


def joined(rows: list[Sample]) -> Iterator[Record]:
    """One image's rows as one sample. An empty caption is reported at its own row."""
    if len(rows) == 1:
        yield rows[0]
        return
    filled = [row for row in rows if "".join(row.captions).strip()] or rows[:1]
    for row in rows:
        if row not in filled:
            yield Problem(row.origin, f"{row.key} has an empty caption", loses_image=False)
    yield filled[0]._replace(captions=tuple(text for row in filled for text in row.captions))


def one_dataset(files: list[Location], root: Location) -> list[Location]:
    """Refuses files that are neither different splits nor numbered parts of one."""
    request, seen = Request(files, root, SourceConfig()), dict[Split, Location]()
    for file in files:
        split = request.split_of(file)
        other = seen.setdefault(split, file)
        if _unnumbered(other) != _unnumbered(file):
            raise CapsightError(
                f"{root}: both {other.name} and {file.name} could be the {split} split. "
                "Give the one that you mean, or name it in data.files."
            )
    return files


def _unnumbered(file: Location) -> str:
    # Years are not parts: COCO 2014 and 2017 hold the same images.
    return re.sub(r"(?<!\d)(?!20[0-3]\d(?!\d))\d+", "", file.name)
