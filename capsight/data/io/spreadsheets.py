"""The sheets of a workbook, with their cells as text."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from capsight.data.io.cells import MergedCell
from capsight.data.io.delimited import Row, trimmed
from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_CELLS, MAX_RECORD_BYTES, TOO_LARGE

_CELL = re.compile(rb"""<(?:\w+:)?c [^>]*?\br=["']([A-Z]{1,3})(\d+)["'][^>]*(?<!/)>""")


def sheets(file: Location) -> Iterator[tuple[str, list[Row]]]:
    """A workbook's sheets, by name. A formula gives the value that was saved with it."""
    content = io.BytesIO(file.read())
    try:
        _check_size(content, file)
        content.seek(0)
        with CalamineWorkbook.from_filelike(content) as book:
            for about in book.sheets_metadata:
                if about.typ == SheetTypeEnum.WorkSheet:
                    sheet = book.get_sheet_by_name(about.name)
                    cells = [
                        [*map(_as_text, row)] for row in sheet.to_python(skip_empty_area=False)
                    ]
                    _fill_down(cells, sheet.merged_cell_ranges or ())
                    rows = (Row(n, _trimmed(row)) for n, row in enumerate(cells, 1))
                    yield about.name, [row for row in rows if row.cells]
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise CapsightError(
            f"{file}: this workbook cannot be read ({error}). Save it again as .xlsx, without a "
            "password."
        ) from error


def _fill_down(cells: list[list[str]], merged: Iterable[tuple[tuple[int, int], ...]]) -> None:
    for (top, left), (bottom, _) in merged:
        for row in cells[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = MergedCell(cells[top][left].strip())


def _trimmed(row: list[str]) -> list[str]:
    return [
        old if isinstance(old, MergedCell) else new
        for old, new in zip(row, trimmed(row), strict=False)
    ]


def _check_size(content: io.BytesIO, file: Location) -> None:
    """calamine holds a sheet as one block, which a single far cell makes gigabytes large."""
    with zipfile.ZipFile(content) as archive:
        for part in (member for member in archive.infolist() if member.filename.endswith(".xml")):
            if part.file_size > MAX_RECORD_BYTES:
                raise CapsightError(f"{file}, {part.filename}: {TOO_LARGE}. Save it as CSV.")
            last_column, last_row = b"A", 0
            for cell in _CELL.finditer(archive.read(part)):
                last_column = max(last_column, cell[1], key=lambda name: (len(name), name))
                last_row = max(last_row, int(cell[2][:9]))
            width = sum(
                26**place * (letter - 64) for place, letter in enumerate(reversed(last_column))
            )
            if width * last_row > MAX_CELLS:
                raise CapsightError(
                    f"{file}: a sheet reaches to {last_column.decode()}{last_row}, over the limit "
                    f"of {MAX_CELLS:,} cells. Delete its stray cells, or save it as CSV."
                )


def _as_text(cell: Any) -> str:
    """A workbook stores 7 as 7.0."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
