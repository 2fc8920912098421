"""The table of records: each image's id and its user's columns.

It is kept apart from shards and embeddings, so that a changed cell trains and embeds nothing.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from capsight.data.column_types import ColumnTypes
from capsight.errors import CapsightError
from capsight.utils.batching import batched
from capsight.utils.files import replacing

FORMAT_VERSION = 1
RECORDS = "records.parquet"
_ROWS_AT_A_TIME = 16_384


def write_records(
    path: Path,
    rows: Callable[[], Iterable[dict[str, Any]]],
    fields: Mapping[str, pa.DataType] = {},
    notes: Mapping[str, str] = {},
) -> None:
    """`rows` is called twice. Each row has `image`, `id`, `columns` as JSON, and the `fields`."""
    types = ColumnTypes(json.loads(row["columns"]) for row in rows())
    named = {"image": pa.string(), "id": pa.string(), **fields}
    metadata = {"format_version": str(FORMAT_VERSION), **notes}
    schema = pa.schema([*map(pa.field, named, named.values()), *types.field], metadata)
    with (
        replacing(path) as draft,
        draft.open("wb") as file,
        pq.ParquetWriter(file, schema, write_page_checksum=True) as writer,
    ):
        for batch in batched(rows(), _ROWS_AT_A_TIME):
            typed = [row | {"columns": types.typed(json.loads(row["columns"]))} for row in batch]
            writer.write_table(pa.Table.from_pylist(typed, schema))


def read_records(path: Path, remedy: str, **wanted: list[Any]) -> pa.Table | None:
    """The rows whose fields have the wanted values. None if there is no such file."""
    if not path.is_file():
        return None
    filters = [(name, "in", values) for name, values in wanted.items()]
    try:
        with path.open("rb") as file:
            table = pq.read_table(file, filters=filters or None, page_checksum_verification=True)
        version = int(table.schema.metadata[b"format_version"])
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise CapsightError(f"{path} is damaged. {remedy}") from error
    if version > FORMAT_VERSION:
        raise CapsightError(f"{path} was written by a later capsight. Upgrade capsight.")
    return table
