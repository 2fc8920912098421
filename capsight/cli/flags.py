"""Flags that spell one parameter of an action in several parts, or in another form.

Each function's parameters are the flags, and it returns the action's argument.
"""

import csv
import re
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict, Unpack

from capsight.errors import CapsightError, printable

_Assignments = Annotated[Sequence[str], ""]
_Images = Annotated[str | None, "the images' folder, if it is not beside the captions"]
_Column = Annotated[str | None, "the table's column of that kind, if it is not detected"]
_FORMATS = (
    "coco, karpathy, flickr, csv, xlsx, jsonl, keyed_json, label_studio, parquet, webdataset, "
    "sidecars, xmp, class_folders, coco_instances, lvis, voc, yolo, cvat, inaturalist, "
    "tiny_imagenet, cifar10, sequence_files, or a plug-in's"
)


class ImageFlags(TypedDict, total=False):
    images: _Images
    image_column: _Column
    id_column: _Column


class DataFlags(ImageFlags, total=False):
    caption_column: _Column
    label_column: _Column
    split_column: _Column
    group_column: Annotated[str | None, "the table's column whose equal values stay in one split"]
    format: Annotated[str | None, f"the format, if it is not detected: {_FORMATS}"]
    encoding: Annotated[str | None, "text encoding, such as cp1251; default: detected"]
    sheet: Annotated[str | None, "the workbook's sheet to read"]


def overrides(*, set: _Assignments = ()) -> dict[str, Any]:
    from capsight.config.documents import parse_assignments

    return parse_assignments(set)


def data_overrides(*, set: _Assignments = (), **flags: Unpack[DataFlags]) -> dict[str, Any]:
    return overrides(set=set) | {f"data.{key}": value for key, value in flags.items() if value}


def reading(*, set: _Assignments = (), **flags: Unpack[ImageFlags]) -> dict[str, Any]:
    return data_overrides(set=set, **flags)


def labels(
    *, labels: Annotated[str, 'the labels, as a CSV row: cat,"dog, small"'] = ""
) -> list[str]:
    rows = csv.reader(labels.splitlines(), skipinitialspace=True)
    return [label for row in rows for label in row if label.strip()]


def where(*, where: _Assignments = ()) -> dict[str, Any]:
    """A column that is given several values may have any of them."""
    found: dict[str, Any] = {}
    for condition in where:
        if not (parts := re.fullmatch(r"\s*([^=]+?)\s*([<>]?=)\s*(.*?)\s*", condition, re.DOTALL)):
            raise CapsightError(
                f"--where {printable(condition)}: write COLUMN=VALUE, 'COLUMN>=N' or 'COLUMN<=N'."
            )
        name, sign, value = parts.groups()
        wanted = found.setdefault(name, [] if sign == "=" else {})
        if isinstance(wanted, list) != (sign == "="):
            raise CapsightError(f"--where gives {printable(name)} a value and a range. Give one.")
        if isinstance(wanted, list):
            wanted.append(value or None)
        else:
            wanted["min" if sign == ">=" else "max"] = value
    return found


def force_reason(
    *,
    force: Annotated[bool, "promote it even if a metric fails; needs --reason"] = False,
    reason: Annotated[str | None, "why it is forced, for the audit trail"] = None,
) -> str | None:
    if force != (reason is not None):
        raise CapsightError("--force and --reason go together. Give both, or neither.")
    return reason
