"""Decides whether a sample is usable, and makes a shard's row of it."""

import io
import json
from typing import Any, NamedTuple

import pyarrow as pa
from PIL import Image

from capsight.data.digests import content_digest
from capsight.data.images import UnreadableImageError, open_reduced
from capsight.data.io.locations import UnreadableFileError
from capsight.data.samples import Problem, Record, Sample
from capsight.data.text.normalization import valid_text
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
_JPEG_QUALITY = 92


class Rules(NamedTuple):
    kind: str
    shrink_to: int | None = None
    keep_images: bool = True


def check(record: Record, rules: Rules) -> tuple[dict[str, Any] | None, list[Problem]]:
    """The row, unless the sample is lost, and what was wrong."""
    if isinstance(record, Problem):
        return None, [record]
    captions, problems = _usable_captions(record)
    if rules.kind == "captions" and not captions:
        cause = problems[0].cause if problems else f"{record.key} has no caption"
        return None, [Problem(record.origin, cause)]
    if rules.kind == "classes" and len(record.labels) != 1:
        return None, [
            Problem(record.origin, f"{record.key} has {len(record.labels)} labels, not 1")
        ]
    try:
        content = record.image if isinstance(record.image, bytes) else record.image.read()
        image, size = open_reduced(content, rules.shrink_to or 1)
    except (UnreadableFileError, UnreadableImageError) as error:
        sought = f" (as {error.name})" if isinstance(error, UnreadableFileError) else ""
        return None, [Problem(record.origin, f"{record.key}: {error.cause}{sought}")]
    if record.objects and (drawn_on := record.objects["size"]) and tuple(drawn_on) != size:
        cause = "is {} x {} when upright, but was annotated at {} x {}".format(*size, *drawn_on)
        return None, [Problem(record.origin, f"{record.key} {cause}")]

    digest = content_digest(content)
    # Boxes and masks are in the image's own pixels.
    if rules.shrink_to and not record.objects and min(size) > rules.shrink_to:
        content = _shrunk(image, size, rules.shrink_to)
    row = {
        "key": valid_text(record.key),
        "image": content if rules.keep_images else b"",
        "captions": captions,
        "labels": record.labels,
        "width": size[0],
        "height": size[1],
        "digest": digest,
        "id": json.dumps(record.id),
        "objects": record.objects and json.dumps(record.objects),
    }
    return row, problems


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


def _shrunk(image: Image.Image, size: tuple[int, int], shorter_side: int) -> bytes:
    width, height = (min(65500, round(side * shorter_side / min(size))) for side in size)
    encoded = io.BytesIO()
    image.resize((width, height), Image.Resampling.LANCZOS).save(
        encoded, "JPEG", quality=_JPEG_QUALITY
    )
    return encoded.getvalue()
