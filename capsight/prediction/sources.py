"""The images of a folder or of a dataset, with or without captions, one after another."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from capsight.config.sections.data import ImagesOnly
from capsight.data.digests import content_digest
from capsight.data.images import has_image_suffix
from capsight.data.io.image_tree import sample_walk
from capsight.data.io.locations import Location, matching
from capsight.data.io.tars import TAR_NAMES, tar_files
from capsight.data.io.zips import as_folder
from capsight.data.litter import is_litter
from capsight.data.readers import open_source
from capsight.data.samples import Problem, Sample
from capsight.errors import CapsightError, TransientError
from capsight.utils.charsets import valid_text

# Beside a table or Parquet files, fewer may be mere examples.
_SURELY_THE_IMAGES = 10
_SHARD_NUMBER = re.compile(r"(?<!\d)0\d{2,}(?!\d)")
_IS_TAR = matching(*TAR_NAMES)
_IS_TABLE = matching("*.csv", "*.tsv", "*.jsonl", "*.xlsx")


class Item(NamedTuple):
    name: str
    """The image's path below the source's folder, its URL, or its name in a shard."""
    image: Location | bytes | None
    error: str | None = None
    """Why there is not an image."""
    sample: Sample | None = None
    """The table's row that names it."""

    def version(self) -> str:
        """A stamp that changes with the image and costs no read. Empty if none can tell."""
        if isinstance(self.image, bytes):
            return _digest(self.image)
        stamp = self.image.stamp(strict=True) if self.image else ""
        # One word is a size alone, from a server that gives no date or tag.
        return stamp if " " in stamp else ""


def row_stamp(version: str, content: bytes) -> str:
    """What a row was made from. While `version` holds, its image need not be read again."""
    return f"{version}|{_digest(content)}"


def stamp_digest(stamp: str) -> int:
    """The `content_digest` of the bytes that a row was made from."""
    return int(stamp.rpartition("|")[2], 16)


def has_version(stamp: str | None, version: str) -> bool:
    return bool(stamp and version and stamp.startswith(f"{version}|"))


def has_same_content(stamp: str | None, other: str) -> bool:
    return bool(stamp and stamp.rpartition("|")[2] == other.rpartition("|")[2])


def _digest(content: bytes) -> str:
    return f"{content_digest(content):016x}"


def is_deleted(path: str) -> bool:
    """Whether a local file is missing from a folder that is there and holds others."""
    return not os.path.lexists(path) and _has_entries(os.path.dirname(path))


def looks_unmounted(path: str) -> bool:
    """Whether a local path leads into an empty folder or a dead link, as on a missing disk."""
    if os.path.exists(path):
        return False
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return not (os.path.isfile(path) or _has_entries(path))


def _has_entries(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


class ImageListing(NamedTuple):
    root: Location
    """What the names of files start from."""
    items: Iterator[Item]
    rows_beside: Callable[[], Iterator[Item]] = lambda: iter(())
    """The rows of a table that lies beside loose images."""


def open_images(path: str, config: ImagesOnly) -> ImageListing:
    place = as_folder(Location.of(path))
    is_folder = not (config.files or place.is_pattern) and place.is_dir()
    files: Iterator[Location]
    if is_folder:
        files = (place / (prefix + name) for prefix, names in sample_walk(place) for name in names)
    else:
        files = iter((place.within(config.files) if config.files else place).expand())
    root = _root(place, is_folder or bool(config.files))
    tars = list[Location]()
    is_told = _is_told(config)

    def loose() -> Iterator[Item]:
        for file in files:
            if has_image_suffix(file.name):
                yield _item(file, root)
            elif _IS_TAR(file.name):
                tars.append(file)

    def items() -> Iterator[Item]:
        """Loose images always count. Nothing that lies beside them takes their place."""
        count = 0
        for item in () if is_told else loose():
            count += 1
            yield item
        # Beside images, only numbered shards are data. Any other archive is somebody's backup.
        if shards := [tar for tar in tars if not count or _SHARD_NUMBER.search(tar.name)]:
            yield from _members(shards, root)
        elif not count:
            yield from _records(path, config, root)
        elif count < _SURELY_THE_IMAGES and is_folder and not tars:
            with suppress(_NoDataset):
                found = list(islice(records := _records(path, config, root), _SURELY_THE_IMAGES))
                if sum(item.error is None and not _is_absent(item) for item in found) > count:
                    yield from chain(found, records)

    def rows_beside() -> Iterator[Item]:
        if is_folder and not is_told and any(map(_IS_TABLE, place.listing()[1])):
            with suppress(_NoDataset):
                yield from _records(path, config, root)

    # The first is taken now, so that a wrong source is refused before the model is loaded.
    first = list(islice(rest := items(), 1))
    return ImageListing(root, chain(first, rest), rows_beside)


class _NoDataset(CapsightError):
    pass


def _is_told(config: ImagesOnly) -> bool:
    return bool(
        config.format not in ("auto", "webdataset")
        or config.images
        or config.image_column
        or config.id_column
    )


def _is_absent(item: Item) -> bool:
    return isinstance(item.image, Location) and not item.image.fs and not item.image.is_file()


def _root(place: Location, is_folder: bool) -> Location:
    root = place if is_folder else place.parent
    while root.is_pattern:
        root = root.parent
    return root


def _item(file: Location, root: Location) -> Item:
    return Item(valid_text(file.below(root) or str(file)), file)


def _members(tars: list[Location], root: Location) -> Iterator[Item]:
    for tar in tars:
        for name, content in tar_files(tar):
            if has_image_suffix(name) and not is_litter(name.removeprefix("./")):
                member = valid_text(f"{tar.below(root) or tar.name}/{name.removeprefix('./')}")
                yield Item(member, content, "it is a link" if content is None else None)


def _records(path: str, config: ImagesOnly, root: Location) -> Iterator[Item]:
    try:
        source = open_source(path, config)
    except TransientError:
        raise
    except CapsightError as error:
        raise _NoDataset(str(error).replace("captioned or labelled images", "images")) from error
    for record in source.records():
        if isinstance(record, Problem):
            if record.loses_image:
                yield Item(valid_text(record.origin), None, valid_text(record.cause))
        elif isinstance(record.image, Location):
            yield _item(record.image, root)._replace(sample=record)
        else:
            yield Item(valid_text(record.key), record.image, sample=record)
