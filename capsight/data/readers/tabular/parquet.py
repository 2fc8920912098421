"""Parquet, with images embedded as Hugging Face writes them, or named."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from capsight.data.io.cells import Label, image_content
from capsight.data.io.locations import Location
from capsight.data.io.split_names import Split, split_in_cell
from capsight.data.readers.file_groups import is_shard
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.labels import Classes, Labelled, numbered
from capsight.data.readers.request import Reader, Request, joined
from capsight.data.readers.tabular.tables import TableFile, described, named_source
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError

_ROWS_AT_A_TIME = 32


def _first_look(request: Request, file: Location) -> tuple[TableFile, str, list[str], bool]:
    """The first rows, the declared label column, its classes, and whether images are embedded."""
    with _opened(file) as table:
        head = next(table.iter_batches(_ROWS_AT_A_TIME), None)
        rows, declared = head.to_pylist() if head else [], _class_label(table.schema_arrow)
    if not rows:
        raise CapsightError(f"{file}: this file has no rows. Check that it is complete.")
    is_embedded = any(image_content(cell) for row in rows for cell in row.values())
    label, classes = (
        ("", []) if request.config.label_column not in (None, declared[0]) else declared
    )
    return TableFile(request, file, rows), label, classes, is_embedded


def claims(inventory: Inventory) -> Iterator[Claim]:
    def judge(file: Location) -> Finding | None:
        if inventory.given:
            return Finding(Evidence.NONE, "it is a Parquet file")
        # img2dataset writes the list of what it fetched beside what it fetched.
        beside = (file.parent / file.stem, file.parent / f"{file.stem}.tar")
        if (
            file.stem.isdecimal()
            and (beside[0].is_dir() or beside[1].is_file())
            and inventory.config.format == "auto"
        ):
            return None
        if is_shard(file.name) and _is_empty(file):
            return None
        table, label, *_ = _first_look(Request.for_file(file, inventory), file)
        return table.finding(inventory.labelled, label) or Finding(Evidence.NONE, "")

    return inventory.claims(["*.parquet"], judge, are_shards=True)


def read(request: Request) -> Source:
    filled = next((file for file in request.files if not _is_empty(file)), request.files[0])
    first, label, classes, is_embedded = _first_look(request, filled)
    columns = first.columns("labels" if request.labelled else None, label)
    classes = classes if columns.labels == (label,) else []

    def named(row: dict[str, Any]) -> dict[str, Any]:
        """Hugging Face marks a row that has no label with -1."""
        if classes and label in row:
            numbers = row[label] if isinstance(row[label], list) else [row[label]]
            row[label] = [
                Label(classes[number]) for number in numbers if number in range(len(classes))
            ]
        return row

    def all_rows() -> Iterator[Labelled | Problem]:
        for file in request.files:
            table = first if file == first.file else first.for_another(request, file)
            rows = ((origin, named(row)) for origin, row in _rows(file, columns.names, True))
            yield from table.samples(columns, rows)

    if not is_embedded:
        return named_source("parquet", request, columns, all_rows(), classes)

    # The splits and the classes come from their own columns, without reading an image.
    found, splits = Classes(columns.labels if columns.are_flags else classes), set[Split]()
    for file in request.files:
        default, others = request.split_of(file), columns.names[len(columns.images) :]
        if not (columns.split or columns.labels):
            splits.add(default)
            continue
        for origin, row in _rows(file, [name for name in others if name not in columns.captions]):
            splits.add(split_in_cell(columns.split_of(row), default, origin))
            with suppress(ValueError):  # That row is listed when it is read.
                found.add(columns.labels_of(named(row)), origin)
    numbers = found.numbers()

    def records() -> Iterator[Record]:
        # Neighbours only: gathering the others would mean copying every image.
        numbered_rows = (
            row if isinstance(row, Problem) else numbered(*row, numbers) for row in all_rows()
        )
        if not (columns.captions or columns.labels):
            yield from numbered_rows
            return
        for _, run in groupby(
            numbered_rows,
            lambda r: (r.image, r.split, r.labels, r.objects) if isinstance(r, Sample) else r,
        ):
            alike = list(run)
            samples = [record for record in alike if isinstance(record, Sample)]
            yield from (samples[:1] if columns.labels else joined(samples)) if samples else alike

    kind = found.kind if columns.labels else "captions"
    source = Source(
        "parquet", records, frozenset(splits), request.files, kind, list(numbers), holds_images=True
    )
    return described(source, columns)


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


def _is_empty(file: Location) -> bool:
    with _opened(file) as table:
        return not table.metadata.num_rows


def _rows(
    file: Location, names: list[str], with_others: bool = False
) -> Iterator[tuple[str, dict[str, Any]]]:
    with _opened(file) as table:
        if not table.metadata.num_rows:
            return
        if missing := set(names) - set(table.schema_arrow.names):
            raise CapsightError(
                f"{file}: it has no column {min(missing)}, as the others do. Add it."
            )
        wanted = [
            column.name
            for column in table.schema_arrow
            if column.name in names or (with_others and "binary" not in str(column.type))
        ]
        batches = table.iter_batches(_ROWS_AT_A_TIME, columns=wanted, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{file}, row {number}", row) for number, row in enumerate(rows, start=1))


def _class_label(schema: pa.Schema) -> tuple[str, list[str]]:
    """The column that Hugging Face declares a ClassLabel, and its names."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        labels = [n for n in features if isinstance(features[n], dict) and "names" in features[n]]
        return labels[0], [str(name) for name in features[labels[0]]["names"]]
    except (LookupError, TypeError, ValueError):
        return "", []


READER = Reader(read, claims=claims)
