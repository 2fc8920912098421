"""Rows for a source's images: the predictor's results, with an `image` name and a `stamp`.

An unreadable image's row has an `error` and no stamp, so the next call tries it again.
"""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from capsight.data.audit.thumbnails import thumbnail_of_file
from capsight.data.digests import image_key
from capsight.data.images import UnreadableImageError, open_image
from capsight.data.io.file_errors import MissingFileError, UnreadableFileError
from capsight.data.io.locations import Location, image_bytes
from capsight.data.pixel_range import PixelRange
from capsight.inference.feature_cache import FeatureTable
from capsight.inference.pixels import Loaded
from capsight.inference.predictor import CONTENT_KEY, PredictionRequest, PredictionRow, Predictor
from capsight.prediction.sources import (
    Item,
    has_same_content,
    has_version,
    is_deleted,
    row_stamp,
    stamp_digest,
)
from capsight.utils.charsets import valid_text

SAME, DELETED, UNREACHABLE = "is_same", "is_deleted", "is_unreachable"
"""Flags of a row: only its stamp is new; its file is gone; its file could not be reached."""


class PendingImage(NamedTuple):
    item: Item
    known: str | None = None
    """The stamp of its earlier row. If that still holds, it gives no row."""
    wants_thumbnail: bool = False


def predicted_rows(
    predictor: Predictor, request: PredictionRequest, batch_size: int, tasks: Iterable[PendingImage]
) -> Iterator[PredictionRow]:
    """Rows in order. An image whose stamp still holds gives none."""
    cached = predictor.cached_features(request)
    load = partial(_load, predictor.bundle.preprocessing.pixel_range, cached)
    return filter(None, predictor.rows(tasks, request, load, batch_size, _is_remote, cached=cached))


def _is_remote(task: PendingImage) -> bool:
    return isinstance(task.item.image, Location) and bool(task.item.image.fs)


def _load(
    pixel_range: PixelRange | None, cached: FeatureTable, task: PendingImage
) -> Loaded[PredictionRow]:
    item = task.item
    row: PredictionRow = {"image": item.name, "stamp": None}
    if item.image is None:
        return row | {"error": item.error}, None
    try:
        # The version is taken first, so that a change during the read is seen the next time.
        if has_version(task.known, version := item.version()):
            return {}, None
        content = image_bytes(item.image)
        if has_same_content(task.known, stamp := row_stamp(version, content)):
            return {} if stamp == task.known else row | {"stamp": stamp, SAME: True}, None
        key = image_key(content, stamp_digest(stamp))
        image = None if key in cached else open_image(content, None, pixel_range)
        if task.wants_thumbnail:
            row["thumbnail"] = thumbnail_of_file(content, pixel_range)
        return row | {"stamp": stamp, CONTENT_KEY: key}, image
    except UnreadableImageError as error:
        return row | {"error": valid_text(error.cause)}, None
    except UnreadableFileError as error:
        fault = DELETED if _is_deleted(item.image, error) else UNREACHABLE
        return row | {"error": valid_text(error.cause), fault: True}, None


def _is_deleted(image: Location | bytes, error: UnreadableFileError) -> bool:
    if not (isinstance(error, MissingFileError) and isinstance(image, Location)):
        return False
    return bool(image.fs) or os.path.isfile(image.on_disk) or is_deleted(image.on_disk)
