"""Joins the rows that continue a record, as a shop's export has one for each image or variant."""

from collections.abc import Iterator

from capsight.data.io.cells import MergedCell, as_text, is_blank
from capsight.data.io.column_names import KEY_NAMES, Row, best_named, plain
from capsight.data.io.columns import Columns
from capsight.data.samples import Problem

Rows = Iterator[tuple[str, Row] | Problem]
"""Each with its origin."""


def by_record(columns: Columns, rows: Rows) -> Iterator[list[tuple[str, Row]] | Problem]:
    """Each record's rows, with their blanks filled from its first. Bare variants are left out."""
    record: list[tuple[str, Row]] = []
    for entry in rows:
        if isinstance(entry, Problem):
            yield from [record] if record else []
            yield entry
            record = []
            continue
        origin, row = entry
        if record and _continues(columns, record[0][1], row):
            first = {k: cell for k, cell in record[0][1].items() if k not in columns.images}
            record.append((origin, first | {k: v for k, v in row.items() if not is_blank(v)}))
        elif columns.images_of(row) or not _is_variant(columns, record, row):
            yield from [record] if record else []
            record = [entry]
    yield from [record] if record else []


def _continues(columns: Columns, first: Row, row: Row) -> bool:
    said = [row.get(name) for name in (*columns.captions, *columns.labels)]
    if any(
        isinstance(cell, MergedCell)
        for cell in (*said[: len(columns.captions)], row.get(columns.id or ""))
    ):
        return True
    if not columns.record or columns.are_flags or not all(map(is_blank, said)):
        return False
    if not (key := as_text(row.get(columns.record))):
        is_bare = all(is_blank(cell) for name, cell in row.items() if name not in columns.images)
        return is_bare and not is_blank(first.get(columns.record))
    # Any other first column may be a category, whose rows do not share their text.
    is_key = columns.record == columns.id or bool(best_named([columns.record], KEY_NAMES))
    emptied = sum(is_blank(row.get(name)) and not is_blank(cell) for name, cell in first.items())
    return key == as_text(first.get(columns.record)) and (is_key or emptied > len(said) + 1 > 1)


def _is_variant(columns: Columns, record: list[tuple[str, Row]], row: Row) -> bool:
    """Whether a row is a size or a colour of a product that has a row of its own."""
    if any(plain(name).startswith("parent") and not is_blank(cell) for name, cell in row.items()):
        return True
    key = columns.id_of(row)
    return bool(key and record and key == columns.id_of(record[0][1]))
