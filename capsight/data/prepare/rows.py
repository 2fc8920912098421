"""Decides whether a sample is usable, and makes a shard's row of it."""

import io
import json
from typing import Any, NamedTuple

import pyarrow as pa
from PIL import Image

from capsight.config.sections.data import PixelsConfig, SourceConfig
from capsight.data.audit.thumbnails import MEASURED_SIDE, sharpness, thumbnail_bytes
from capsight.data.column_types import as_json
from capsight.data.deep_images import UnusableError
from capsight.data.digests import content_digest
from capsight.data.images import UnreadableImageError, open_deep, open_image, open_reduced
from capsight.data.io.file_errors import UnreadableFileError
from capsight.data.io.locations import image_bytes
from capsight.data.pixel_range import Spread, choose_range
from capsight.data.prepare.splits import draw
from capsight.data.prepare.suspicions import is_flat
from capsight.data.samples import Objects, Problem, Record, Sample
from capsight.errors import TransientError
from capsight.utils.charsets import valid_text
from capsight.utils.limits import MAX_CAPTION_CHARACTERS

ROW_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "image": pa.large_binary(),
        "captions": pa.list_(pa.string()),
        "labels": pa.list_(pa.int32()),
        "width": pa.int32(),
        "height": pa.int32(),
        "digest": pa.uint64(),
        "id": pa.string(),
        "objects": pa.large_string(),
    }
)
FACTS_SCHEMA = pa.schema(
    {
        "record_id": pa.string(),
        "group": pa.string(),
        "columns": pa.large_string(),
        "draw": pa.float64(),
        "thumbnail": pa.large_binary(),
        "sharpness": pa.float32(),
        "is_blank": pa.bool_(),
    }
)
"""What splitting and the audit need of a row. It is not among the prepared data."""
_JPEG_QUALITY = 92


class Rules(NamedTuple):
    kind: str
    shrink_to: int | None = None
    pixels: PixelsConfig = PixelsConfig()
    skip_unreachable: bool = False
    keep_images: bool = True

    @classmethod
    def of(cls, kind: str, config: SourceConfig) -> "Rules":
        return cls(kind, config.shrink_to, config.pixels, config.skip_unreachable)


def check(record: Record, rules: Rules) -> tuple[dict[str, Any] | None, list[Problem]]:
    """The row, unless the sample is lost, and what was wrong.

    Besides its columns, a row has its facts, and a deep image's `spread`.
    """
    if isinstance(record, Problem):
        return None, [record]
    row, problems = _row(record, rules)
    return row, [problem._replace(id=valid_text(record.record_id)) for problem in problems]


def _row(record: Sample, rules: Rules) -> tuple[dict[str, Any] | None, list[Problem]]:
    captions, problems = _usable_captions(record)
    if rules.kind == "captions" and not captions:
        cause = problems[0].cause if problems else f"{record.key} has no caption"
        return None, [Problem(record.origin, cause)]
    if rules.kind == "classes" and len(record.labels) != 1:
        return None, [
            Problem(record.origin, f"{record.key} has {len(record.labels)} labels, not 1")
        ]
    try:
        content = image_bytes(record.image)
        # Boxes and masks are in the image's own pixels.
        picture = _picture(content, None if record.objects else rules.shrink_to, rules.pixels)
    except (UnreadableFileError, UnreadableImageError, UnusableError) as error:
        if isinstance(error, TransientError) and not rules.skip_unreachable:
            raise TransientError(
                f"{error} To go on without such images, set data.skip_unreachable to true."
            ) from error
        sought = f" (as {error.name})" if isinstance(error, UnreadableFileError) else ""
        cause = getattr(error, "cause", str(error))
        return None, [Problem(record.origin, f"{record.key}: {cause}{sought}")]
    size = picture["width"], picture["height"]
    if record.objects and (drawn_on := record.objects["size"]) and tuple(drawn_on) != size:
        cause = "is {} x {} when upright, but was annotated at {} x {}".format(*size, *drawn_on)
        return None, [Problem(record.origin, f"{record.key} {cause}")]
    row = picture | {
        "record_id": valid_text(record.record_id),
        "group": record.group and valid_text(record.group),
        "columns": as_json(record.columns),
        "draw": draw(record),
        "key": valid_text(record.key),
        "captions": captions,
        "labels": record.labels,
        "digest": content_digest(content),
        # A table's ids are among its records, so that changing one trains nothing.
        "id": json.dumps(record.id if record.columns is None else None),
        "objects": record.objects and json.dumps(_in_pixels(record.objects, size)),
    }
    return row, problems


def _picture(content: bytes, shrink_to: int | None, pixels: PixelsConfig) -> dict[str, Any]:
    found: dict[str, Any]
    if deep := open_deep(content, bool(pixels.bands)):
        size = (deep.values.shape[1], deep.values.shape[0])
        found = {"spread": (spread := Spread.of(deep, pixels))}
        image = open_image(content, None, choose_range([spread], pixels))
    else:
        image, size = open_reduced(content, max(shrink_to or 0, MEASURED_SIDE))
        found = {}
    if shrink_to and min(size) > shrink_to:
        width, height = (min(65500, round(side * shrink_to / min(size))) for side in size)
        content = (
            deep.shrunk((width, height), pixels.no_data) if deep else _shrunk(image, width, height)
        )
    found |= {"thumbnail": thumbnail_bytes(image), "sharpness": sharpness(image)}
    return found | {
        "is_blank": is_flat(image),
        "image": content,
        "width": size[0],
        "height": size[1],
    }


def _in_pixels(objects: Objects, size: tuple[int, int]) -> Objects:
    if not objects.get("is_relative"):
        return objects

    def scaled(numbers: list[float]) -> list[float]:
        return [round(number * size[place % 2], 2) for place, number in enumerate(numbers)]

    instances = [instance.copy() for instance in objects["instances"]]
    for instance in instances:
        instance["box"] = scaled(instance["box"])
        instance["area"] = instance["box"][2] * instance["box"][3]
        if "mask" in instance:
            instance["mask"] = list(map(scaled, instance["mask"]))
    return Objects(size=list(size), instances=instances)


def _usable_captions(sample: Sample) -> tuple[list[str], list[Problem]]:
    kept, faults = [], []
    for caption in map(str.strip, sample.captions):
        if not caption:
            faults.append("an empty caption")
        elif len(caption) > MAX_CAPTION_CHARACTERS:
            faults.append(f"a caption over the limit of {MAX_CAPTION_CHARACTERS:,} characters")
        else:
            kept.append(valid_text(caption))
    return kept, [Problem(sample.origin, f"{sample.key} has {fault}", False) for fault in faults]


def _shrunk(image: Image.Image, width: int, height: int) -> bytes:
    encoded = io.BytesIO()
    image.resize((width, height), Image.Resampling.LANCZOS).save(
        encoded, "JPEG", quality=_JPEG_QUALITY
    )
    return encoded.getvalue()
