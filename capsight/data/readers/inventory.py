"""What lies in a dataset's folder, for each reader to say what it makes of it."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

from capsight.config.sections.data import SourceConfig
from capsight.data.images import has_image_suffix
from capsight.data.io.image_tree import ImageTree, sample_walk
from capsight.data.io.json_shapes import JsonShape
from capsight.data.io.locations import Location, matching
from capsight.data.io.sidecar_names import ImageNames
from capsight.data.readers.file_groups import datasets, family
from capsight.errors import CapsightError, TransientError

ONE_PER_IMAGE = (
    ".txt",
    ".text",
    ".caption",
    ".json",
    ".xml",
    ".cls",
    ".xmp",
    ".yaml",
    ".yml",
    ".mat",
)
# More than this in one folder, and they are taken for one file for each image.
_MOST_OF_A_SUFFIX = 200
_MOST_OPENED, _TRIED_OF_A_SERIES = 48, 4


class Evidence(IntEnum):
    """What a reading rests on. Among those that account for the images, the highest wins."""

    NONE = 0
    FOLDERS = 1
    EMBEDDED = 2
    """Captions inside the image files."""
    LABELS = 3
    CAPTIONS = 4


class Finding(NamedTuple):
    evidence: Evidence
    why: str


class Claim(NamedTuple):
    files: list[Location]
    """The dataset's files, or the one folder that is the dataset."""
    finding: Finding
    uses: tuple[str, ...] = ()
    """Patterns for the names of the files that it reads besides."""
    seen: Any = None
    """What the reader has learnt on the way, which its request gives back to it."""


class Folder(NamedTuple):
    images: int
    files: list[str]
    """Neither images, nor one for each image."""
    per_image: Counter[str]
    """The rest, by suffix."""

    @classmethod
    def of(cls, names: list[str]) -> "Folder":
        images, others = list[str](), list[tuple[str, str, str]]()
        for name in names:
            if has_image_suffix(name):
                images.append(name)
            else:
                stem, suffix = os.path.splitext(name)
                others.append((name, stem, suffix.lower()))
        known = ImageNames(images if others else ())
        counts = Counter(suffix for _, _, suffix in others)
        files, per_image = [], Counter[str]()
        for name, stem, suffix in others:
            is_many = counts[suffix] > _MOST_OF_A_SUFFIX
            if suffix in ONE_PER_IMAGE and (is_many or known.begun_by(stem)):
                per_image[suffix] += 1
            else:
                files.append(name)
        return cls(len(images), files, per_image)

    def has(self, suffixes: Sequence[str]) -> bool:
        return any(map(self.per_image.get, suffixes)) or any(
            name.lower().endswith(tuple(suffixes)) for name in self.files
        )


class Inventory:
    """A listing of a folder, or of the files that were `given`."""

    def __init__(
        self, root: Location, config: SourceConfig, labelled: bool, given: Sequence[Location] = ()
    ) -> None:
        self.root, self.config, self.labelled, self.given = root, config, labelled, list(given)
        self.folders = {} if given else {at: Folder.of(names) for at, names in sample_walk(root)}
        self.tree_of = cache(ImageTree)
        self.images = sum(folder.images for folder in self.folders.values())
        self.faults: dict[Location, CapsightError] = {}
        """The errors of the files that could not be looked into."""
        self._shapes: dict[Location, JsonShape] = {}

    @cached_property
    def wrappers(self) -> list[str]:
        """The root, and each folder below it that is the only one there, such as VOCdevkit."""
        chain = [""]
        for prefix in list(self.folders)[1:]:
            inner = (folder for folder in self.folders if folder.count("/") == prefix.count("/"))
            if any(name != prefix for name in inner):
                break
            chain.append(prefix)
        return chain

    def root_of(self, files: list[Location]) -> Location:
        if self.given or files[0].is_dir():
            return self.root if self.given else files[0]
        holding = (self.root / prefix for prefix in reversed(self.wrappers[1:]))
        return next(
            (
                folder
                for folder in holding
                if folder.name.lower() not in ("annotations", "data")
                and all(file.below(folder) for file in files)
            ),
            self.root,
        )

    def names(self, *patterns: str) -> list[str]:
        """The names of the files that match, with their folders; the shallowest first."""
        fits = matching(*patterns)
        found = (
            at + name for at, folder in self.folders.items() for name in filter(fits, folder.files)
        )
        return sorted(found, key=lambda name: name.count("/"))

    def shape(self, file: Location) -> JsonShape:
        if file not in self._shapes:
            self._shapes[file] = JsonShape.of(file, self.config.encoding)
        return self._shapes[file]

    def claims(
        self,
        patterns: Sequence[str],
        judge: Callable[[Location], Finding | None],
        preferred: str = "*",
        are_shards: bool = False,
        uses: tuple[str, ...] = (),
    ) -> Iterator[Claim]:
        """The matching files that `judge` knows, as datasets. Of a numbered series it sees one.

        Files with a `preferred` name leave the others out. Shards belong together, by any name.
        """
        if self.given:
            if matching(*patterns)(self.given[0].name) and (finding := judge(self.given[0])):
                yield Claim(self.given, finding, uses)
            return
        names, is_preferred = self.names(*patterns), matching(preferred)
        first = [name for name in names if is_preferred(name.rpartition("/")[2])]
        found = self._judged(first, judge, are_shards)
        if len(first) < len(names) and not any(claim.evidence for claim in found.values()):
            found = self._judged(names, judge, are_shards)
        with_images = {prefix for prefix, folder in self.folders.items() if folder.images}
        for evidence in {claim.evidence for claim in found.values()}:
            alike = [name for name, claim in found.items() if claim.evidence == evidence]
            for group in datasets(alike, self.wrappers, with_images, are_shards):
                yield Claim([self.root / name for name in group], found[group[0]], uses)

    def _judged(
        self, names: list[str], judge: Callable[[Location], Finding | None], are_shards: bool
    ) -> dict[str, Finding]:
        findings: dict[object, Finding | None] = {}
        tries, last = Counter[object](), None
        for name in names:
            file, key = self.root / name, family(name)
            # An empty shard says nothing of its series, so a few of those are looked into.
            is_open = tries[key] < _TRIED_OF_A_SERIES and not (findings.get(key) or (0,))[0]
            if file in self.faults or not is_open or len(findings.keys() | {key}) > _MOST_OPENED:
                continue
            try:
                findings[key] = last = judge(file) or findings.get(key)
            except TransientError:
                raise
            except CapsightError as error:
                self.faults[file] = error
            else:
                tries[key] += 1
        sound = (name for name in names if self.root / name not in self.faults)
        each = {name: findings.get(family(name), last if are_shards else None) for name in sound}
        return {name: finding for name, finding in each.items() if finding}
