"""Selects rows by their columns. A filter is only ever compared with values, and never parsed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capsight.errors import CapsightError, printable

Mask = NDArray[np.bool_]
Where = Mapping[str, Any]
"""By column: a value, a list of values, or a range with `min`, `max` or both."""

_BOUNDS = {"min": pc.greater_equal, "max": pc.less_equal}
_KINDS = {pa.string(): "text", pa.bool_(): "true or false"}


def selected(columns: Mapping[str, pa.Array], where: Where, rows: int) -> Mask:
    mask = np.ones(rows, bool)
    for name, wanted in where.items():
        if name not in columns:
            known = f"The columns are: {', '.join(columns)}." if columns else "Index a table first."
            raise CapsightError(printable(f"There is no column {name[:100]}. {known}"))
        mask &= _matches(name, columns[name], wanted)
    return mask


def as_mask(flags: pa.Array) -> Mask:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _matches(name: str, cells: pa.Array, wanted: Any) -> Mask:
    # As floats, so that whole numbers can be compared with 2.5.
    cells = cells.cast(pa.float64()) if pa.types.is_integer(cells.type) else cells
    if not isinstance(wanted, Mapping):
        values = wanted if isinstance(wanted, list | tuple) else [wanted]
        typed = pa.array([_typed(name, value, cells.type) for value in values], cells.type)
        return as_mask(pc.is_in(cells, typed))
    bounds = {key: value for key, value in wanted.items() if value is not None}
    if not bounds or wanted.keys() - _BOUNDS.keys():
        raise CapsightError(printable(f"The range for {name} takes min, max or both. Give those."))
    tests = (_BOUNDS[key](cells, _typed(name, value, cells.type)) for key, value in bounds.items())
    return np.logical_and.reduce(list(map(as_mask, tests)))


def _typed(name: str, value: Any, kind: pa.DataType) -> Any:
    """A command line gives every value as text."""
    try:
        if isinstance(value, str | int | float | None):
            return pa.scalar(value).cast(kind).as_py()
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    holds = _KINDS.get(kind, "numbers")
    raise CapsightError(
        printable(f"The column {name} holds {holds}. Give that, and not {value!r:.100}.")
    )
