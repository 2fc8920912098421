"""One small reader for each format, all giving the same records."""

import os
from dataclasses import replace

from capsight.config.sections.data import DataConfig, ImagesOnly, SourceConfig, is_url
from capsight.data.io.locations import Location
from capsight.data.io.zips import as_folder
from capsight.data.readers.inventory import Inventory
from capsight.data.readers.labelled.coco_labels import with_labels
from capsight.data.readers.passed_over import check_nothing_describes
from capsight.data.readers.recognition import Interpretation, recognize
from capsight.data.readers.split_lists import with_split_lists
from capsight.data.readers.unused_files import unused_files
from capsight.data.samples import Problem, Record, Source
from capsight.errors import CapsightError
from capsight.plugins import READERS
from capsight.utils.signed_urls import unsigned, without_signatures

_FOLDER_FORMATS = ("voc", "sidecars", "xmp", "yolo", "tiny_imagenet")


def open_source(
    path: str, config: SourceConfig, labelled: bool = False, base: str | os.PathLike[str] = ""
) -> Source:
    """`labelled` passes over captions. Relative paths start from `base`."""
    place, images = Location.of(path, base), config.images
    if images and not is_url(images) and not as_folder(Location.of(images, base)).is_dir():
        raise CapsightError(f"{images} is not a folder. Give the folder of the images.")
    why = "" if config.format == "auto" else "it was asked for"
    if not why and (plugin := _recognizing_plugin(place)):
        why, config = "its plug-in knows it", config.model_copy(update={"format": plugin})
    if config.format != "auto" and READERS.package_of(config.format):
        files = _given_files(place, config) or [place]
        inventory = Inventory(place if files[0].is_dir() else _root(files), config, labelled, files)
        reading, unused = recognize(inventory), []
        source = reading.source
    else:
        reading = recognize(inventory := _inventory(place, config, labelled))
        source = with_split_lists(reading.source, inventory)
        is_guess = config.format == "auto" and not isinstance(config, ImagesOnly)
        if reading.format == "class_folders" and is_guess:
            check_nothing_describes(inventory, source.files)
        unused = unused_files(inventory, source.files, reading.claim.uses)
    notes = {"why": why or _why(reading, inventory)} | reading.source.notes
    records = source.records
    source = replace(
        source, records=lambda: map(_without_signature, records()), notes=notes, unused=unused
    )
    if labelled and source.kind == "captions":
        raise CapsightError(f"{path} holds captions, but labelled images are needed. Give those.")
    if isinstance(config, DataConfig) and config.labels and source.kind == "captions":
        return with_labels(source, reading.request)
    return source


def _without_signature(record: Record) -> Record:
    """Names decide splits, and reach shards, reports and MLflow."""
    if isinstance(record, Problem):
        return record._replace(cause=without_signatures(record.cause))
    return record._replace(key=unsigned(record.key)) if "?" in record.key else record


def _recognizing_plugin(place: Location) -> str | None:
    others = (name for name in sorted(READERS.installed) if READERS.package_of(name))
    found = [name for name in others if READERS.load(name).recognizes(place)]
    if len(found) > 1:
        raise CapsightError(
            f"{place} can be read both as {found[0]} and as {found[1]}. Choose with --format, "
            "or in data.format."
        )
    return found[0] if found else None


def _given_files(place: Location, config: SourceConfig) -> list[Location]:
    """The files that a path or pattern names, or None for a folder."""
    if config.files:
        return place.within(config.files).expand()
    if place.is_pattern:
        return place.expand()
    if place.is_dir():
        return []
    if not place.is_file():
        raise place.absent("Give the file, folder or URL of a dataset.")
    return [place]


def _root(files: list[Location]) -> Location:
    root = files[0].parent
    while files[-1].below(root) is None and root.name not in ("", ".."):
        root = root.parent
    return root


def _inventory(place: Location, config: SourceConfig, labelled: bool) -> Inventory:
    place = as_folder(place)
    files = _given_files(place, config)
    if len(files) == 1 and (inside := as_folder(files[0])) != files[0]:
        place, files = inside, []
    if files and config.format in _FOLDER_FORMATS:
        raise CapsightError(
            f"{files[0]} is a file, but the format {config.format} is a folder. Give that."
        )
    inventory = Inventory(_root(files) if files else place, config, labelled, files)
    archives = inventory.names("*.zip")
    # A folder that holds nothing but a download.
    if len(archives) == 1 and not (inventory.images or unused_files(inventory, [], ("*.txt",))):
        return Inventory(as_folder(place / archives[0]), config, labelled)
    return inventory


def _why(reading: Interpretation, inventory: Inventory) -> str:
    why = reading.claim.finding.why or "nothing else would read it"
    if not reading.was_counted:
        return why
    count = len(reading.accounted)
    some = "at least " if count == reading.enough else ""
    of_all = f" of the {inventory.images:,}" if inventory.images >= count else ""
    return f"{why}; it accounts for {some}{count:,}{of_all} images"
