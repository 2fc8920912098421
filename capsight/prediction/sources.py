"""The images of a folder or of a dataset, with or without captions, one after another."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from capsight.config.sections.data import ImagesOnly
from capsight.data.digests import content_digest
from capsight.data.images import has_image_suffix
from capsight.data.io.locations import Location, is_litter, matching
from capsight.data.io.tars import TAR_NAMES, tar_files
from capsight.data.io.zips import as_folder
from capsight.data.readers import open_source
from capsight.data.samples import Problem
from capsight.data.text.normalization import valid_text
from capsight.errors import CapsightError, TransientError

# Beside shards or a table, so few may be mere examples.
_SURELY_THE_IMAGES = 10
_IS_TAR = matching(*TAR_NAMES)


class Item(NamedTuple):
    name: str
    """Its path below the source's folder, its URL, or its name in a shard."""
    image: Location | bytes | None
    error: str | None = None
    """Why there is not an image."""

    def stamp(self) -> str:
        """Changes when the image does."""
        if isinstance(self.image, bytes):
            return f"{content_digest(self.image):016x}"
        return self.image.stamp() if self.image else self.error or ""


class Images(NamedTuple):
    root: Location
    """What the names of files start from."""
    items: Iterator[Item]


def open_images(path: str, config: ImagesOnly) -> Images:
    place = as_folder(Location.of(path))
    is_folder = not (config.files or place.is_pattern) and place.is_dir()
    files: Iterator[Location]
    if is_folder:
        files = (place / (prefix + name) for prefix, names in place.walk() for name in names)
    else:
        files = iter((place.within(config.files) if config.files else place).expand())
    root, tars, is_told = (
        _root(place, is_folder or bool(config.files)),
        list[Location](),
        _is_told(config),
    )

    def loose() -> Iterator[Item]:
        for file in files:
            if has_image_suffix(file.name):
                yield _item(file, root)
            elif _IS_TAR(file.name):
                tars.append(file)

    first = [] if is_told else list(islice(rest := loose(), _SURELY_THE_IMAGES))
    if len(first) == _SURELY_THE_IMAGES or (first and not is_folder):
        return Images(root, chain(first, rest))
    if tars:
        return Images(root, _members(tars, root))
    if not first:
        return Images(root, _records(path, config, root))
    with suppress(_NoDataset):
        found = list(islice(records := _records(path, config, root), _SURELY_THE_IMAGES))
        if sum(own.error is None and not _is_absent(own) for own in found) > len(first):
            return Images(root, chain(found, records))
    return Images(root, iter(first))


class _NoDataset(CapsightError):
    pass


def _is_told(config: ImagesOnly) -> bool:
    return bool(config.format not in ("auto", "webdataset") or config.images or config.image_column)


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
                own = valid_text(f"{tar.below(root) or tar.name}/{name.removeprefix('./')}")
                yield Item(own, content, "it is a link" if content is None else None)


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
            yield _item(record.image, root)
        else:
            yield Item(valid_text(record.key), record.image)
