"""Files that go with an image by name: beside it, or in a twin of its `images` folder."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from capsight.data.images import has_image_suffix, may_be_image
from capsight.data.io.image_tree import sample_walk
from capsight.data.io.locations import Location, loose
from capsight.data.io.sidecar_names import ImageNames
from capsight.data.io.split_names import Split, folder_splits
from capsight.data.litter import IMAGE_FOLDERS
from capsight.data.readers.inventory import Inventory
from capsight.data.samples import Problem, Sample

_FOLDERS_LOOKED_AT, _IMAGES_LOOKED_AT = 12, 24
_ABOUT_THE_DATASET = {"readme", "license", "licence", "notes", "classes"}

Pair = tuple[Sample, list[Location]]


class Companions(NamedTuple):
    suffixes: tuple[str, ...]
    twins: tuple[str, ...]
    """The names of folders that mirror `images`."""

    def some(self, inventory: Inventory) -> list[list[Location]]:
        """The companion files of a few images that have any."""
        root, folders = inventory.root, inventory.folders
        with_files = {loose(at) for at, folder in folders.items() if folder.has(self.suffixes)}
        promising = [
            prefix
            for prefix, folder in folders.items()
            if folder.images
            and with_files & {loose(at) for at in (prefix, *self._twins_of(prefix))}
        ]
        # Those with a file for each image first: another folder may hold only a readme.
        promising.sort(key=lambda at: not any(map(folders[at].per_image.get, self.suffixes)))
        found: list[list[Location]] = []
        for prefix in promising[:_FOLDERS_LOOKED_AT]:
            names = (root / prefix).listing()[1]
            folder, files = self._files_for(root, prefix, names)
            matches = filter(None, (_of(name, files) for name in names if has_image_suffix(name)))
            found += (
                [folder / name for name in each] for each in islice(matches, _IMAGES_LOOKED_AT)
            )
            if len(found) >= _IMAGES_LOOKED_AT:
                break
        return found

    def layout(self, root: Location) -> tuple[dict[str, Split | None], set[Location]]:
        """The split of each folder of images, and the twins that are in use."""
        prefixes, twins = [], set()
        for prefix, names in sample_walk(root):
            if any(map(has_image_suffix, names)):
                prefixes.append(prefix)
                if self._twins_of(prefix):
                    twins |= {self._files_for(root, prefix, names)[0]} - {root / prefix}
        return folder_splits(prefixes), twins

    def pairs(
        self, root: Location, splits: dict[str, Split | None], twins: set[Location]
    ) -> Iterator[Pair | Location]:
        """Each image with its files, and alone each file that has no image."""
        for prefix, names in sample_walk(root):
            if (place := root / prefix) in twins:
                continue
            folder, files = self._files_for(root, prefix, names)
            unused = {name for each in files.values() for name in each}
            for name in names:
                found = _of(name, files)
                if has_image_suffix(name) or (found and may_be_image(name)):
                    unused -= set(found)
                    image, split = place / name, splits.get(prefix) or "train"
                    origin = str(folder / found[0] if found else image)
                    yield Sample(prefix + name, image, origin, split), [folder / n for n in found]
            for name in sorted(unused):
                if name.partition(".")[0].lower() not in _ABOUT_THE_DATASET:
                    yield folder / name

    def _twins_of(self, prefix: str) -> list[str]:
        parts = prefix.split("/")
        places = [at for at, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS][-1:]
        return [
            "/".join([*parts[:at], twin, *parts[at + 1 :]]) for at in places for twin in self.twins
        ]

    def _files_for(
        self, root: Location, prefix: str, names: list[str]
    ) -> tuple[Location, dict[str, list[str]]]:
        """The companion files' folder, and their names by stem."""
        images = list(filter(has_image_suffix, names))
        beside = self._by_stem(names, images)
        if images and not any(_of(name, beside) for name in images):
            for twin in self._twins_of(prefix):
                folder = root
                for part in filter(None, twin.split("/")):
                    folder = folder.child(part)
                if files := self._by_stem(folder.listing()[1], images):
                    return folder, files
        return root / prefix, beside

    def _by_stem(self, names: Sequence[str], images: Sequence[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        known = ImageNames(images)
        for suffix in self.suffixes:
            stems = {n: loose(n[: -len(suffix)]) for n in names if n.lower().endswith(suffix)}
            taken = set(stems.values())
            for name, stem in stems.items():
                # A file with the image's very name outranks one that only begins with it.
                image = known.begun_by(stem)
                found.setdefault(image if image and image not in taken else stem, []).append(name)
        return found


def _of(image: str, files: dict[str, list[str]]) -> list[str]:
    """`a.jpg.txt`, or else `a.txt`. Where `A.txt` is there too, the case must match."""
    for stem in (image, os.path.splitext(image)[0]):
        if found := files.get(loose(stem)):
            return [name for name in found if name.startswith(stem)] or found
    return []


def orphan(file: Location) -> Problem:
    return Problem(str(file), "no image has this name")
