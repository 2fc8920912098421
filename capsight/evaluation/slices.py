"""Cuts the scored images into slices by their user's columns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_FEWEST_IMAGES, _MOST_SLICES, _MOST_NUMBERS = 5, 100, 8


class Slice(NamedTuple):
    column: str
    value: str
    rows: list[int]


def slices_of(rows: Sequence[Mapping[str, Any]]) -> list[Slice]:
    """The largest slices. They follow from the columns alone, and never from a score."""
    found = [
        Slice(column, value, places)
        for column in dict.fromkeys(name for row in rows for name in row)
        for value, places in _by_value([row.get(column) for row in rows])
        if _FEWEST_IMAGES <= len(places) < len(rows)
    ]
    return sorted(found, key=lambda part: -len(part.rows))[:_MOST_SLICES]


def _by_value(cells: list[Any]) -> Iterator[tuple[str, list[int]]]:
    """Rows by their value, or by its quartile where a column has many numbers."""
    numbers = [cell for cell in cells if type(cell) in (int, float)]
    edges = None
    if len(set(numbers)) > _MOST_NUMBERS:
        edges = np.unique(np.quantile(numbers, np.linspace(0, 1, 5), method="nearest"))
    rows = defaultdict[str, list[int]](list)
    for row, cell in enumerate(cells):
        if edges is None or cell is None:
            rows["(empty)" if cell is None else str(cell)].append(row)
        else:
            upper = max(1, int(np.searchsorted(edges, cell)))
            rows[f"{edges[upper - 1]:g} to {edges[upper]:g}"].append(row)
    yield from rows.items()
