"""Gives each of a user's columns one type, whether its cells were typed or were text."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from capsight.utils.charsets import valid_text
from capsight.utils.signed_urls import without_signatures

Cells = Mapping[str, Any]

# A leading zero or plus marks a code, such as a barcode or a phone number.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,14})")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})?\.[0-9]+([eE][-+]?[0-9]{1,2})?")
_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def as_json(cells: Cells | None) -> str:
    """The cells as JSON, in which dates and other such values are text, and no URL is signed."""
    plain = {
        valid_text(str(name)): without_signatures(cell)
        if isinstance(cell, str) and "?" in cell
        else cell
        for name, cell in (cells or {}).items()
    }
    return json.dumps(plain, default=str)


def _is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def _type_of(cell: Any) -> type:
    if isinstance(cell, float):
        return float if math.isfinite(cell) else str
    text = str(cell).strip()
    if text.lower() in ("true", "false"):
        return bool
    return int if _WHOLE.fullmatch(text) else float if _DECIMAL.fullmatch(text) else str


class ColumnTypes:
    """The narrowest type that holds all of each column's cells."""

    def __init__(self, rows: Iterable[Cells]) -> None:
        seen: dict[str, set[type]] = {}
        for row in rows:
            for name, cell in row.items():
                types = seen.setdefault(name, set())
                if str not in types and not _is_empty(cell):
                    types.add(_type_of(cell))
        self._types = {
            name: types.pop() if len(types) == 1 else float if types == {int, float} else str
            for name, types in seen.items()
        }

    @property
    def field(self) -> list[pa.Field]:
        """The field `columns`, or none: Parquet cannot hold an empty struct."""
        fields = {name: _TYPES[kind] for name, kind in self._types.items()}
        return [pa.field("columns", pa.struct(fields))] if fields else []

    def typed(self, row: Cells) -> dict[str, Any]:
        return {name: _converted(row.get(name), kind) for name, kind in self._types.items()}


def _converted(cell: Any, kind: type) -> Any:
    if _is_empty(cell):
        return None
    if kind is bool:
        return str(cell).strip().lower() == "true"
    if kind is str:
        return valid_text(cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False))
    return kind(cell)
