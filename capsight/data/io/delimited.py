"""CSV and its relatives: finds the separator and the header, and gives rows with their lines."""

import csv
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_LINE_CHARACTERS

# In the order in which they win a tie: captions often hold commas, and seldom tabs.
_SEPARATORS = "\t;|,"
CODE_FENCE = "```"
"""Around a table that was copied from a chat or a README."""
_LINES_LOOKED_AT = 300


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Trimmed, and without the empty ones at the end."""
    has_open_quote: bool = False


def split_rows(
    lines: Iterable[tuple[int, str]],
    separator: str,
    file: object = None,
    names_an_image: Callable[[str], bool] = lambda _: False,
) -> Iterator[Row]:
    """Blank rows are left out. A line that is not valid CSV is taken as it stands, alone."""
    source, again, taken = iter(lines), deque[tuple[int, str]](), list[tuple[int, str]]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line[1].rstrip(" ") + "\n"

    def is_a_row(text: str) -> bool:
        cells = text.split(separator)
        is_as_wide = separator == "\t" and len(cells) == taken[0][1].count(separator) + 1
        has_image = any(names_an_image(cell.strip()) for cell in cells if " " not in cell.strip())
        return len(cells) > 1 and (has_image or (is_as_wide and bool(cells[0].strip('" '))))

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=separator, skipinitialspace=True, strict=True
            ):
                # A stray quote may be closed by another, rows further on.
                if len(taken) > 1 and any(
                    is_a_row(inner) for cell in cells for inner in cell.split("\n")[1:]
                ):
                    raise csv.Error
                number = taken[0][0]
                taken.clear()
                if cells := trimmed(cells):
                    yield Row(number, cells)
            return
        except csv.Error:
            (number, text), *swallowed = taken
            taken.clear()
            again.extendleft(reversed(swallowed))
            # Tab-separated files seldom quote at all, so there a lone quote is only text.
            has_open_quote = separator != "\t" and text.count('"') % 2 == 1
            if has_open_quote and _is_endless(again, source):
                raise CapsightError(
                    f"{file}, line {number}: a quote opens here, and none follows within the "
                    f"limit of {MAX_LINE_CHARACTERS:,} characters. Close or remove it."
                ) from None
            yield Row(number, [*map(_unquoted, trimmed(text.split(separator)))], has_open_quote)


def _is_endless(waiting: deque[tuple[int, str]], rest: Iterator[tuple[int, str]]) -> bool:
    """Whether no quote comes within the limit. The lines that are looked at join `waiting`."""
    if any('"' in text for _, text in waiting):
        return False
    length = 0
    for line in rest:
        waiting.append(line)
        if '"' in line[1] or (length := length + len(line[1]) + 1) > MAX_LINE_CHARACTERS:
            break
    return length > MAX_LINE_CHARACTERS


def trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _unquoted(cell: str) -> str:
    return cell[1:-1] if cell.startswith('"') and cell.find('"', 1) == len(cell) - 1 else cell


class Table:
    """`header` is empty where there is none, and `first_rows` where no table was found."""

    def __init__(
        self,
        file: Location,
        encoding: str | None,
        heads_a_column: Callable[[str], bool],
        names_an_image: Callable[[str], bool],
    ) -> None:
        self.file, self._encoding, self._names_an_image = file, encoding, names_an_image
        lines = list(islice(numbered_lines(file, encoding), _LINES_LOOKED_AT))
        # Caffe's lists: a name, a space and a label.
        pairs = [text.split(" ") for _, text in lines if text]
        are_pairs = all(len(pair) == 2 and names_an_image(pair[0]) for pair in pairs)
        separators = _SEPARATORS + " " * are_pairs
        readings = {
            separator: without_title(
                list(split_rows(lines, separator, file, names_an_image)),
                heads_a_column,
                names_an_image,
            )
            for separator in separators
        }

        def fit(separator: str) -> tuple[int, int, int]:
            header, rows = readings[separator]
            widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
            with_images = sum(any(map(names_an_image, r.cells)) for r in rows if len(r.cells) > 1)
            return sum(map(heads_a_column, header)), with_images, max(widths.values(), default=0)

        self._separator = max(separators, key=fit)
        self.header, self.first_rows = readings[self._separator]

    def rows(self) -> Iterator[Row]:
        lines = numbered_lines(self.file, self._encoding)
        rows = split_rows(lines, self._separator, self.file, self._names_an_image)
        first = self.first_rows[0].line
        # Files that were joined end to end repeat their header.
        rows = (row for row in rows if row.line >= first and row.cells != self.header)
        return (row for row in rows if row.cells != [CODE_FENCE])


def without_title(
    rows: list[Row], heads_a_column: Callable[[str], bool], names_an_image: Callable[[str], bool]
) -> tuple[list[str], list[Row]]:
    """The header, which may be empty, and the rows below it."""
    wide = [index for index, row in enumerate(rows) if len(row.cells) > 1]
    first = next((i for i in wide if any(map(names_an_image, rows[i].cells))), len(rows))
    above = [index for index in wide if index < first]
    known = {index: sum(map(heads_a_column, rows[index].cells)) for index in above}
    if any(known.values()):
        header = max(above, key=known.__getitem__)
    elif first == len(rows):
        return [], []
    elif above and sum(map(bool, rows[above[-1]].cells)) > 1:
        header = above[-1]
    else:
        return [], rows[first:]
    return rows[header].cells, rows[header + 1 :]
