"""One small reader for each format, all giving the same records."""

import os
from collections.abc import Callable
from functools import partial

from capsight.config.sections.data import DataConfig, SourceConfig, is_url
from capsight.data.io.locations import Location
from capsight.data.readers.captioned import (
    coco,
    flickr,
    karpathy,
    parquet,
    sidecars,
    tables,
    webdataset,
)
from capsight.data.readers.format_detection import find_in_folder, format_of_file
from capsight.data.readers.labelled import cifar, class_folders, instances, sequence_files, voc
from capsight.data.readers.labelled.coco_labels import with_labels
from capsight.data.readers.request import Request
from capsight.data.samples import Source
from capsight.errors import CapsightError

_READERS: dict[str, Callable[[Request], Source]] = {
    "coco": coco.read,
    "flickr": flickr.read,
    "karpathy": karpathy.read,
    "webdataset": webdataset.read,
    "parquet": parquet.read,
    "csv": tables.read_csv,
    "jsonl": tables.read_jsonl,
    "sidecars": sidecars.read,
    "voc": voc.read,
    "cifar10": cifar.read,
    "sequence_files": sequence_files.read,
    "class_folders": class_folders.read,
    **{f: partial(instances.read, format=f) for f in ("coco_instances", "lvis", "inaturalist")},
}


def is_pattern(path: str) -> bool:
    return ("{" in path or "*" in path) and not os.path.exists(path)


def recognize(path: str, config: SourceConfig, labelled: bool = False) -> tuple[str, Request]:
    """The format, and the files to read. `labelled` passes over a folder's captions."""
    place = Location.of(path)
    if config.images and not is_url(config.images) and not Location.of(config.images).is_dir():
        raise CapsightError(f"{config.images} is not a folder. Give the folder of the images.")
    if not config.files and not is_pattern(path) and place.is_dir():
        format, files, root = find_in_folder(place, config, labelled)
        return format, Request(files, root, config)
    if config.files:
        files = place.within(config.files).expand()
    elif is_pattern(path):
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


def open_source(path: str, config: SourceConfig, labelled: bool = False) -> Source:
    format, request = recognize(path, config, labelled)
    source = _READERS[format](request)
    if labelled and source.kind == "captions":
        raise CapsightError(f"{path} holds captions, but labelled images are needed. Give those.")
    if isinstance(config, DataConfig) and config.labels and source.kind == "captions":
        return with_labels(source, request)
    return source
