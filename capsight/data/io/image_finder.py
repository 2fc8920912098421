"""Finds the image that a dataset names, as whoever wrote the name meant it."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from capsight.data.images import has_image_suffix
from capsight.data.io.locations import Location
from capsight.errors import CapsightError

_URL = re.compile(r"(https?|s3|gs|gcs|az|abfs|hf)://(?!.*::)")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_MOST_SUBFOLDERS_SEARCHED = 32


class ImageFinder:
    """Looks in `expected`, in order, and then in the folders directly under `base`."""

    def __init__(self, base: Location, expected: Iterable[Location]) -> None:
        self._base = base
        named = list(dict.fromkeys(expected))
        # A web server may serve a folder's files without listing them.
        self._expected = named if base.fs else [f for f in named if f.is_dir()] or [base]
        self._remote_folders: dict[str, Location] = {}
        self._loose_names = lru_cache(64)(_by_loose_name)

    def find(self, name: str) -> Location:
        """Where it is, or else where it should have been."""
        if _URL.match(name):
            return Location.of(name)
        name = name.replace("\\", "/").replace("\0", "")
        folder, _, file = name.rpartition("/")
        if folder in self._remote_folders and has_image_suffix(file):
            return self._remote_folders[folder] / file  # Asking first would double the requests.
        for loosely in (False, True):
            for spelling in self._spellings(name):
                if found := self._find(spelling, loosely):
                    if found.fs:
                        self._remote_folders[folder] = found.parent
                    return found
        return self._expected[0] / name

    def _spellings(self, name: str) -> Iterator[str]:
        yield name
        parts = name.split("/")
        for start in range(1, len(parts)):
            # A path on the machine where the dataset was made, or one through the base folder.
            if _ABSOLUTE.match(name) or parts[start - 1] == self._base.name:
                yield "/".join(parts[start:])

    def _find(self, name: str, loosely: bool) -> Location | None:
        for folder in self._expected:
            if found := self._matches(folder, name, loosely):
                break
        else:
            hits = (self._matches(folder, name, loosely) for folder in self._subfolders)
            found = list(dict.fromkeys(file for files in hits for file in files))
        if len(found) > 1:
            raise CapsightError(
                f"The image {name} could be {found[0]} or {found[1]}. Give its full name in the "
                "dataset, or name the folder with --images or data.images."
            )
        return found[0] if found else None

    def _matches(self, folder: Location, name: str, loosely: bool) -> list[Location]:
        file = folder / name
        if not loosely:
            return [file] if file.is_file() else []
        parent = file.parent
        return [parent / real for real in self._loose_names(parent).get(_loose(file.name), ())]

    @cached_property
    def _subfolders(self) -> list[Location]:
        folders = [folder for folder in self._base.folders() if folder not in self._expected]
        return folders if len(folders) <= _MOST_SUBFOLDERS_SEARCHED else []


def _loose(name: str) -> str:
    """Windows and macOS ignore case, and macOS spells accents in two parts."""
    return unicodedata.normalize("NFC", name).casefold()


def _by_loose_name(folder: Location) -> dict[str, tuple[str, ...]]:
    """With and without the suffix, since an id such as 007 stands for 007.jpg."""
    names: dict[str, tuple[str, ...]] = {}
    for real in filter(has_image_suffix, folder.listing()[1]):
        for key in (_loose(real), _loose(os.path.splitext(real)[0])):
            names[key] = (*names.get(key, ()), real)
    return names
