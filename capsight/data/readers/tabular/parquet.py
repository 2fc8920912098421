"""Parquet, with images embedded as Hugging Face writes them, or named."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from capsight.data.digests import content_digest
from capsight.data.io import columns
from capsight.data.io.locations import Location
from capsight.data.readers.request import ByImage, Reader, Request, joined, split_in_cell
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError

_ROWS_AT_A_TIME = 32


def read(request: Request) -> Source:
    first = request.files[0]
    with _opened(first) as table:
        head = next(table.iter_batches(_ROWS_AT_A_TIME), None)
        names, rows = table.schema_arrow.names, head.to_pylist() if head else []
        label, classes = _class_label(table.schema_arrow)
    if not rows:
        raise CapsightError(f"{first}: this file has no rows. Check that it is complete.")
    try:
        chosen, label, classes = columns.choose_columns(names, rows, request.config, first), "", []
    except CapsightError:
        images = columns.image_columns(names, rows)
        if not label or len(images) != 1 or request.config.caption_column:
            raise
        chosen = columns.Columns(images[0], (), None)

    def all_rows() -> Iterator[Record]:
        for file in request.files:
            finder, default = request.finder(file), request.split_of(file)
            for origin, row in _rows(file, [chosen.image, *chosen.captions, chosen.split, label]):
                name, content = _name_and_content(row[chosen.image])
                if not name:
                    yield Problem(origin, f"its {chosen.image} is empty")
                    continue
                split = split_in_cell(columns.as_text(row.get(chosen.split or "")), default, origin)
                labels = (row[label],) if row.get(label) in range(len(classes)) else ()
                image = content or finder.find(name)
                yield Sample(name, image, origin, split, chosen.captions_of(row), labels)

    if not any(_name_and_content(row[chosen.image])[1] for row in rows):
        named = ByImage(all_rows())
        return Source("parquet", named, named.splits, request.files, _kind(label), classes)

    def records() -> Iterator[Record]:
        # Neighbours only: gathering the others would mean copying every image.
        for _, run in groupby(
            all_rows(), lambda r: (r.image, r.split, r.labels) if isinstance(r, Sample) else r
        ):
            own = list(run)
            samples = [record for record in own if isinstance(record, Sample)]
            yield from joined(samples) if samples else own

    splits = request.splits()
    if chosen.split:
        splits = frozenset(
            split_in_cell(columns.as_text(row[chosen.split]), request.split_of(file), origin)
            for file in request.files
            for origin, row in _rows(file, [chosen.split])
        )
    return Source(
        "parquet", records, splits, request.files, _kind(label), classes, holds_images=True
    )


def _kind(label: str) -> Any:
    return "classes" if label else "captions"


@contextmanager
def _opened(file: Location) -> Iterator[pq.ParquetFile]:
    with file.open(seekable=True) as stream:
        try:
            # Buffered, or Arrow would read a whole row group of images at once.
            yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise CapsightError(
                f"{file}: this is not a whole Parquet file ({error}). Fetch it again."
            ) from error


def _rows(file: Location, names: list[str | None]) -> Iterator[tuple[str, dict[str, Any]]]:
    wanted = list(dict.fromkeys(filter(None, names)))
    with _opened(file) as table:
        if missing := set(wanted) - set(table.schema_arrow.names):
            raise CapsightError(
                f"{file}: it has no column {min(missing)}, as the others do. Add it."
            )
        batches = table.iter_batches(_ROWS_AT_A_TIME, columns=wanted, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{file}, row {number}", row) for number, row in enumerate(rows, start=1))


def _name_and_content(cell: Any) -> tuple[str, bytes | None]:
    name, content = (
        (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, None)
    )
    if isinstance(cell, bytes):
        name, content = None, cell
    if content and not name:
        # By its content, so that it keeps its split wherever its row moves.
        name = f"{content_digest(content):016x}"
    return columns.image_name(name), content


def _class_label(schema: pa.Schema) -> tuple[str, list[str]]:
    """The column that Hugging Face declares a ClassLabel, and its names."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        labels = [n for n in features if isinstance(features[n], dict) and "names" in features[n]]
        return labels[0], [str(name) for name in features[labels[0]]["names"]]
    except (LookupError, TypeError, ValueError):
        return "", []


READER = Reader(read)
