"""The sheets of a workbook, with their cells as text."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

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
                    cells = book.get_sheet_by_name(about.name).to_python(skip_empty_area=False)
                    rows = (
                        Row(n, trimmed([*map(_as_text, row_cells)]))
                        for n, row_cells in enumerate(cells, 1)
                    )
                    yield about.name, [row for row in rows if row.cells]
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise CapsightError(
            f"{file}: this workbook cannot be read ({error}). Save it again as .xlsx, without a "
            "password."
        ) from error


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
