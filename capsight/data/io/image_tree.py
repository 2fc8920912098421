"""The one listing of the images below a folder, and an index that finds them by name."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from capsight.data.images import has_image_suffix
from capsight.data.io.file_errors import UnreadableFileError
from capsight.data.io.locations import Location, loose
from capsight.data.io.zips import as_folder
from capsight.data.litter import IMAGE_FOLDERS, masks_among, may_hold_masks
from capsight.errors import TransientError

_MOST_FOLDERS, _MOST_ARCHIVES = 500_000, 32


def sample_walk(root: Location) -> Iterator[tuple[str, list[str]]]:
    """`Location.walk`, without the images that are masks of others."""
    masks: tuple[str, ...] = ()
    for prefix, names in root.walk():
        above, _, folder = prefix.rstrip("/").rpartition("/")
        if may_hold_masks(folder) and any(
            name.lower() in IMAGE_FOLDERS for name in (root / above).listing()[0]
        ):
            masks = (prefix,)
        images = list(filter(has_image_suffix, names))
        left_out = set(images) if prefix.startswith(masks) else masks_among(images)
        yield prefix, [name for name in names if name not in left_out]


class ImageTree:
    """An index of a folder's images, listed on first use. Right paths never need it."""

    def __init__(self, base: Location) -> None:
        self._base = base

    def matches(self, name: str) -> list[str]:
        """The paths that end in this path, name or stem. A number may lack its leading zeros."""
        *above, last = [part for part in loose(name).split("/") if part not in ("", ".")] or [""]
        has_suffix = has_image_suffix(last)
        stem, folders = (
            os.path.splitext(last)[0] if has_suffix else last,
            "/".join(["", *above, ""]),
        )
        found = [
            (prefix, file)
            for prefix, file in self._by_stem.get(_key(stem), ())
            if f"/{loose(prefix)}".replace(".zip/", "/").endswith(folders.replace(".zip/", "/"))
            and (not has_suffix or loose(file).endswith(last[len(stem) :]))
        ]
        exact = [entry for entry in found if loose(os.path.splitext(entry[1])[0]) == stem]
        return [prefix + file for prefix, file in exact or found]

    def location(self, path: str) -> Location:
        top, _, rest = path.partition("/")
        return as_folder(self._base / top) / rest if rest else self._base / top

    @cached_property
    def top_folders(self) -> set[str]:
        """The names of the folders in the first two levels."""
        prefixes = {prefix for entries in self._by_stem.values() for prefix, _ in entries}
        return {name.removesuffix(".zip") for prefix in prefixes for name in prefix.split("/")[:2]}

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, str]]]:
        found = defaultdict[str, list[tuple[str, str]]](list)
        archives = self._base.files("*.zip")
        tops = {f"{file.name}/": file for file in archives if len(archives) <= _MOST_ARCHIVES}
        for top, place in ({"": self._base} | tops).items():
            try:
                for below, names in islice(sample_walk(as_folder(place)), _MOST_FOLDERS):
                    prefix = top + below
                    for name in filter(has_image_suffix, names):
                        found[_key(loose(os.path.splitext(name)[0]))].append((prefix, name))
            except UnreadableFileError as error:  # The images that it hides are listed as missing.
                if isinstance(error, TransientError):
                    raise
        return found


def _key(stem: str) -> str:
    return stem.lstrip("0") or stem[:1] if stem.isdecimal() else stem
