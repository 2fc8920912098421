"""Turns what a user calls a dataset into places that DVC can hash."""

import os
import posixpath
from collections.abc import Sequence
from itertools import chain, takewhile
from typing import TypeVar

from capsight.config.sections.data import SourceConfig
from capsight.data.io.locations import Location
from capsight.data.io.zips import ZipMember, as_folder
from capsight.data.samples import Sample, Source

Options = TypeVar("Options", bound=SourceConfig)


def hashable(path: str, config: Options, source: Source) -> tuple[str, Options]:
    """`path` as one folder or file, and `images` set if they lie outside it. All absolute."""
    files = config.files
    if Location.of(path).is_pattern:
        parts = path.split("/")
        plain = len(list(takewhile(lambda part: not set(part) & set("{*"), parts)))
        path, files = "/".join(parts[:plain]), "/".join(parts[plain:])
    elif not files and len(source.files) > 1 and not as_folder(Location.of(path)).is_dir():
        # Its neighbours are read too, such as Flickr's lists of splits.
        path, _, files = path.rpartition("/")
    images = config.images or (None if source.holds_images else _image_folder(source, path))
    return path, config.model_copy(update={"files": files, "images": images})


def _image_folder(source: Source, path: str) -> str | None:
    place, common = Location.of(path), None
    for record in source.records():
        image = record.image if isinstance(record, Sample) else None

        if not isinstance(image, Location) or image.fs != place.fs:
            continue
        if common is None or not _holds(common, image):
            if not image.fs and not image.is_file():
                continue
            # An archive is watched as one file.
            is_packed = isinstance(image, ZipMember)
            common = common or (Location(image.path, image.fs) if is_packed else image.parent)
            while not _holds(common, image) and common != common.parent:
                common = common.parent
    if common is None or _holds(place, common):
        return None
    # Up to the folder that lies beside the captions, which later images may join.
    for base in (place.parent, place.parent.parent):
        if _holds(base, common):
            while base not in (common, common.parent):
                common = common.parent
            break
    return str(common)


def _holds(folder: Location, other: Location) -> bool:
    separator = posixpath.sep if folder.fs else os.sep
    return (other.path + separator).startswith(folder.path.rstrip(separator) + separator)


def files_outside(source: Source, places: Sequence[Location]) -> list[str]:
    """The absolute paths of the local files that a source reads, apart from those in `places`."""
    inside = tuple(os.path.abspath(place.on_disk) + os.sep for place in places if not place.fs)
    records = () if source.holds_images else source.records()
    images = (record.image for record in records if isinstance(record, Sample))
    paths = (
        os.path.abspath(file.on_disk)
        for file in chain(source.files, images)
        if isinstance(file, Location) and not file.fs
    )
    return list(dict.fromkeys(path for path in paths if not (path + os.sep).startswith(inside)))
