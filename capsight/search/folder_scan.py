"""A folder's images, embedded for one search. Only those that are not cached are decoded."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from capsight.data.audit.thumbnails import thumbnail_of_file
from capsight.data.images import UnreadableImageError, image_paths
from capsight.data.io.locations import Location
from capsight.errors import CapsightError, printable
from capsight.inference.predictor import BATCH_SIZE, PredictionRequest, Predictor
from capsight.prediction.rows import PendingImage, predicted_rows
from capsight.prediction.sources import Item
from capsight.search.collection import Collection
from capsight.utils.charsets import valid_text
from capsight.utils.terminal import Report
from capsight.utils.vectors import Rows, Vectors, unit


class FolderScan(Collection):
    def __init__(self, predictor: Predictor, folder: Path, report: Report) -> None:
        paths, self._range = image_paths([folder]), predictor.bundle.preprocessing.pixel_range
        tasks = (
            PendingImage(Item(str(number), Location.of(str(path.absolute()))))
            for number, path in enumerate(paths)
        )
        rows = list(predicted_rows(predictor, PredictionRequest(), BATCH_SIZE, tasks))
        read = [row for row in rows if "error" not in row]
        if unread := [printable(str(paths[int(row["image"])])) for row in rows if "error" in row]:
            if not read:
                raise CapsightError(
                    f"No image could be read, such as {unread[0]}. Check the folder."
                )
            report(
                f"warning: {len(unread):,} of {len(paths):,} images could not be read, "
                f"such as {unread[0]}."
            )
        self._paths = [paths[int(row["image"])] for row in read]
        self.names = pa.array([valid_text(str(path)) for path in self._paths])
        self.stamps = pa.array([row["stamp"] for row in read])
        self._vectors = unit(np.stack([row["embedding"] for row in read]))

    def scores(self, rows: Rows, query: Vectors) -> Vectors:
        return (self._vectors @ query)[rows]

    def vector(self, row: int) -> Vectors:
        return self._vectors[row]

    def thumbnails(self, rows: Rows) -> list[bytes | None]:
        return [self._thumbnail(self._paths[row]) for row in rows]

    def place_of(self, name: str) -> str:
        return name

    def _thumbnail(self, path: Path) -> bytes | None:
        with suppress(OSError, UnreadableImageError):
            return thumbnail_of_file(path.read_bytes(), self._range)
        return None
