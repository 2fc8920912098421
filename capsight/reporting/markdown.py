"""Tables that read well in a terminal and as Markdown. Whatever is put into one stays text."""

import re
from collections.abc import Sequence

from capsight.errors import printable

# An underscore inside a word means nothing, and names are full of them.
_MARKUP = re.compile(r"[|\\<\[*`]|(?<![^\W_])_|_(?![^\W_])")


def as_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    cells = [[as_markdown(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
