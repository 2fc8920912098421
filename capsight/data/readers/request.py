"""What a reader is asked to read, and the conventions that readers share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from capsight.config.base import Section
from capsight.config.sections.data import SourceConfig
from capsight.data.images import has_image_suffix
from capsight.data.io.groups import Groups
from capsight.data.io.image_finder import ImageFinder
from capsight.data.io.image_tree import ImageTree
from capsight.data.io.locations import Location
from capsight.data.io.split_names import Split, split_in_path, split_named
from capsight.data.io.zips import as_folder
from capsight.data.readers.inventory import Claim, Inventory
from capsight.data.samples import Problem, Record, Sample, Source


@dataclass(frozen=True)
class Request:
    files: list[Location]
    root: Location
    """The folder that was given, or else the one that holds the first file."""
    config: SourceConfig
    settings: Any = None
    labelled: bool = False
    """Labels are wanted, even if there are captions too."""
    seen: Any = None
    """The evidence of the reader's own claim."""
    tree_of: Callable[[Location], ImageTree] = ImageTree
    """An inventory's lists each folder once for all readers."""

    @classmethod
    def for_file(cls, file: Location, inventory: Inventory) -> "Request":
        return cls([file], inventory.root, inventory.config, tree_of=inventory.tree_of)

    def given_split(self, file: Location) -> Split | None:
        """A file's split, by the name of its folder, else by its own, else by those further up."""
        *above, folder = (file.parent.below(self.root) or "").split("/")
        is_coco_val = file.stem.startswith(("captions", "instances")) and "val" in file.stem
        named = split_named(folder) or split_named(file.stem) or split_in_path(reversed(above))
        return named or ("val" if is_coco_val else None)

    def split_of(self, file: Location) -> Split:
        return self.given_split(file) or "train"

    def splits(self) -> frozenset[Split]:
        return frozenset(map(self.split_of, self.files))

    def finder(
        self, file: Location, subset: str = "", also: Iterable[Location] = ()
    ) -> ImageFinder:
        """A finder for the images that `file` names. `subset` is the folder that they may be in."""
        split = self.given_split(file)
        if base := self.images_apart():
            images = base.child("images")
            places = [base.child(subset), base, images.child(subset), images]
            return ImageFinder(base, places, split, None, self.tree_of(base))
        base = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
        images = base.child("images")
        places = [base.child(subset), images.child(subset)] if subset else [base]
        # With images of its own beside it, a namesake further up is another picture.
        is_apart = base != self.root and not any(map(has_image_suffix, base.listing()[1]))
        outer = [self.root, self.root.child("images")] if is_apart else []
        expected = [*places, images, *also, base, *outer]
        return ImageFinder(base, expected, split, self.root, self.tree_of(base))

    def images_apart(self) -> Location | None:
        images = self.config.images
        return as_folder(Location.of(images, self.root.base)) if images else None


@dataclass(frozen=True)
class Reader:
    """A format. The registry holds these."""

    read: Callable[[Request], Source]
    Settings: type[Section] = Section
    """The reader's typed `data.settings`, which `Request.settings` gives."""
    recognizes: Callable[[Location], bool] = lambda _: False
    """Whether a file or folder is of a plug-in's format, when `data.format` is auto."""
    claims: Callable[[Inventory], Iterable[Claim]] = lambda _: ()
    """For a built-in format, finds the datasets that it sees among some files."""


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
