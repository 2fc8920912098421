"""Tells the format of a file, and finds the dataset in a folder."""

import fnmatch
from collections.abc import Callable, Iterator
from functools import cache, partial

from capsight.config.sections.data import SourceConfig
from capsight.data.io.hadoop import is_sequence_file
from capsight.data.io.json_files import JsonFile
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.data.io.tars import TAR_NAMES, is_tar
from capsight.data.readers.captioned import coco, flickr, sidecars, tables, webdataset
from capsight.data.readers.coco_layout import json_files
from capsight.data.readers.labelled import cifar, class_folders, sequence_files, voc
from capsight.data.readers.request import one_dataset, with_split_folders
from capsight.errors import CapsightError

_MOST_JSON_FILES_OPENED, _DEEPEST_WRAPPING = 16, 4
_ONLY_CAPTIONED = {"coco", "flickr", "karpathy", "webdataset", "csv", "jsonl", "sidecars"}
_ADVICE = "Check the path; `capsight inspect --help` lists the formats."


def format_of_file(file: Location, config: SourceConfig) -> str:
    def is_named(*patterns: str) -> bool:
        return any(fnmatch.fnmatch(file.name.lower(), pattern) for pattern in patterns)

    if is_tar(file):
        return "webdataset" if webdataset.is_webdataset(file) else "class_folders"
    if is_named(*flickr.NAMES):
        return "flickr"
    if file.suffix == ".json":
        return _format_of_json(file, config) or "coco"
    by_suffix = {
        **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv"),
        **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
        **{".parquet": "parquet", ".bin": "cifar10", ".seq": "sequence_files"},
    }
    if file.suffix in by_suffix:
        return by_suffix[file.suffix]
    if is_sequence_file(file):
        return "sequence_files"
    remedy = {".zip": "Unpack it.", ".xlsx": "Save it as CSV.", ".xls": "Save it as CSV."}
    raise CapsightError(
        f"{file}: this is no dataset that capsight knows. {remedy.get(file.suffix, _ADVICE)}"
    )


def _format_of_json(file: Location, config: SourceConfig) -> str | None:
    if tables.is_a_list(file, config) or _has_a_record_on_each_line(file, config):
        return "jsonl"
    document = JsonFile(file, config.encoding)
    image = document.first("images")
    if "sentences" in image:
        return "karpathy"
    if "neg_category_ids" in image:
        return "lvis"
    note = document.first("annotations")
    if "caption" in note:
        return "coco"
    if "category_id" in note:
        return "coco_instances" if "bbox" in note else "inaturalist"
    return None


def _has_a_record_on_each_line(file: Location, config: SourceConfig) -> bool:
    """As Hugging Face's `to_json` writes, under the suffix .json."""
    try:
        lines = (line.strip() for _, line in numbered_lines(file, config.encoding))
        return next(lines, "").endswith("}") and next(lines, "").startswith("{")
    except CapsightError:
        return False


def find_in_folder(
    root: Location, config: SourceConfig, labelled: bool
) -> tuple[str, list[Location], Location]:
    """The format, its files, and their folder, which may lie below this one."""
    folder = root
    for _ in range(_DEEPEST_WRAPPING):
        for format, find in _searches(folder, config):
            is_wanted = config.format in ("auto", format)
            if is_wanted and not (labelled and format in _ONLY_CAPTIONED) and (files := find()):
                if format == "coco" and config.format == "auto" and flickr.find(folder):
                    raise CapsightError(
                        f"{folder} holds both coco and flickr captions. "
                        "Set data.format to one of them."
                    )
                return format, files, folder
        if len(below := folder.folders()) != 1:
            break
        folder = below[0]  # A wrapper, such as VOCdevkit.
    # Last, because they fit nearly any folder of images.
    is_wanted = config.format in ("auto", "class_folders")
    if is_wanted and (files := class_folders.find(root) or root.files(*TAR_NAMES)):
        return "class_folders", files, root
    wanted = "labelled images" if labelled else "captioned or labelled images"
    wanted = wanted if config.format == "auto" else f"data in the format {config.format}"
    raise CapsightError(f"{root} does not hold {wanted}. {_ADVICE}")


def _searches(
    root: Location, config: SourceConfig
) -> Iterator[tuple[str, Callable[[], list[Location]]]]:
    """Captions before labels, and what is sure before what is a guess."""

    @cache
    def format_of(file: Location) -> str | None:
        try:
            return _format_of_json(file, config)
        except CapsightError:
            if file.stem.lower().startswith(("captions", "instances", "dataset", "lvis", "train")):
                raise
            return None  # A stray file need not be valid.

    def in_json(format: str, *preferred: str) -> list[Location]:
        files = json_files(root, *preferred) or json_files(root, "*.json")
        if len(files) > _MOST_JSON_FILES_OPENED:
            return []
        return one_dataset([file for file in files if format_of(file) == format], root)

    def named(*patterns: str) -> list[Location]:
        return [f for folder in with_split_folders(root, "data") for f in folder.files(*patterns)]

    def in_tables(*patterns: str) -> list[Location]:
        files = named(*patterns)
        files = [file for file in files if file.stem.lower() == "metadata"] or files
        return one_dataset([file for file in files if tables.lists_images(file, config)], root)

    def coco_captions() -> list[Location]:
        files = coco.find(root)
        is_other = files and format_of(files[0]) not in ("coco", None)
        return [] if is_other else files

    def shards() -> list[Location]:
        files = named("*.tar") or named(*TAR_NAMES)
        return files if files and webdataset.is_webdataset(files[0]) else []

    yield "coco", coco_captions
    yield "flickr", partial(flickr.find, root)
    yield "voc", partial(voc.find, root)
    yield "cifar10", partial(root.files, *cifar.NAMES)
    yield "karpathy", partial(in_json, "karpathy", "dataset*.json")
    yield "coco", partial(in_json, "coco", "*caption*.json")
    yield "webdataset", shards
    yield "jsonl", partial(in_tables, *tables.JSONL_NAMES)
    yield "csv", partial(in_tables, *tables.CSV_NAMES)
    yield "parquet", partial(named, "*.parquet")
    yield (
        "jsonl",
        lambda: [f for f in in_json("jsonl", "captions*.json") if tables.lists_images(f, config)],
    )
    yield "coco_instances", partial(in_json, "coco_instances", "instances*.json")
    yield "lvis", partial(in_json, "lvis", "lvis*.json")
    yield "inaturalist", partial(in_json, "inaturalist", "train*.json", "val*.json")
    yield "sequence_files", partial(sequence_files.find, root)
    yield "sidecars", partial(sidecars.find, root)
