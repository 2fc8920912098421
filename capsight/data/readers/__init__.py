"""One small reader for each format, all giving the same records."""

import os
from dataclasses import replace

from capsight.config.sections.data import DataConfig, SourceConfig, is_url
from capsight.data.io.locations import Location
from capsight.data.readers.format_detection import find_in_folder, format_of_file
from capsight.data.readers.labelled.coco_labels import with_labels
from capsight.data.readers.request import Request
from capsight.data.samples import Source
from capsight.errors import CapsightError
from capsight.plugins import READERS


def _recognize(place: Location, config: SourceConfig, labelled: bool) -> tuple[str, Request]:
    """The format, and the files to read."""
    images = config.images
    if images and not is_url(images) and not Location.of(images, place.base).is_dir():
        raise CapsightError(f"{images} is not a folder. Give the folder of the images.")
    if config.format == "auto":
        others = (name for name in sorted(READERS.installed) if READERS.package_of(name))
        format = next((name for name in others if READERS.load(name).recognizes(place)), "auto")
        config = config.model_copy(update={"format": format})
    if not config.files and not place.is_pattern and place.is_dir():
        if config.format != "auto" and READERS.package_of(config.format):
            return config.format, Request([place], place, config)
        format, files, root = find_in_folder(place, config, labelled)
        return format, Request(files, root, config)
    if config.files:
        files = place.within(config.files).expand()
    elif place.is_pattern:
        files = place.expand()
    elif place.is_file():
        files = [place]
    else:
        state = "does not exist, or cannot be reached" if place.fs else "does not exist"
        raise CapsightError(f"{place} {state}. Give the file, folder or URL of a dataset.")
    format = format_of_file(files[0], config) if config.format == "auto" else config.format
    if format in ("voc", "sidecars"):
        raise CapsightError(
            f"{files[0]} is a file, but the format {format} is a folder. Give that."
        )
    root = files[0].parent
    return format, Request(files, root if files[-1].parent == root else root.parent, config)


def open_source(
    path: str, config: SourceConfig, labelled: bool = False, base: str | os.PathLike[str] = ""
) -> Source:
    """`labelled` passes over a folder's captions. Relative paths start from `base`."""
    format, request = _recognize(Location.of(path, base), config, labelled)
    reader = READERS.load(format)
    source = reader.read(replace(request, settings=reader.Settings(**config.settings)))
    if labelled and source.kind == "captions":
        raise CapsightError(f"{path} holds captions, but labelled images are needed. Give those.")
    if isinstance(config, DataConfig) and config.labels and source.kind == "captions":
        return with_labels(source, request)
    return source
