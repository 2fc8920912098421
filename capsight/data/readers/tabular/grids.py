"""Tables of cells: CSV and its relatives, and workbooks."""

from collections.abc import Iterable
from functools import partial

from capsight.data.io.cells import names_an_image
from capsight.data.io.column_names import heads_a_column, plain
from capsight.data.io.delimited import Row, Table, without_title
from capsight.data.io.locations import Location
from capsight.data.io.split_names import split_named
from capsight.data.io.spreadsheets import sheets
from capsight.data.readers.request import Request
from capsight.data.readers.tabular.continuation import Rows
from capsight.data.readers.tabular.tables import ROWS_LOOKED_AT, table_reader
from capsight.data.samples import Problem
from capsight.errors import CapsightError, suggestion


def _delimited_rows(file: Location, request: Request) -> Rows:
    config = request.config
    opened = partial(Table, file, config.encoding, partial(heads_a_column, config=config))
    if not (table := opened(names_an_image)).first_rows and not file.fs:
        # With no usual heading and no suffix, only the images themselves show where the rows begin.
        finder = request.finder(file)
        table = opened(lambda cell: not cell.isdecimal() and finder.has(cell))
    if table.first_rows:
        names = _names(table.header, table.first_rows)
        yield from rows_by_name(f"{file}, line", names, table.rows(), has_separators=True)


def _sheet_rows(file: Location, request: Request) -> Rows:
    """The rows of the one sheet that lists images, or of several that are named for splits."""
    config = request.config
    every, is_heading = dict(sheets(file)), partial(heads_a_column, config=config)
    asked = [name for name in every if plain(name) == plain(config.sheet or "")]
    if config.sheet and not asked:
        hint = suggestion(config.sheet, every)
        raise CapsightError(f"{file}: there is no sheet {config.sheet}. {hint}")
    tables = {
        name: without_title(every[name], is_heading, names_an_image)
        for name in (asked if config.sheet else every)
    }
    filled = [name for name, (_, rows) in tables.items() if rows]
    chosen = [
        name
        for name in filled
        if any(
            names_an_image(cell) for row in tables[name][1][:ROWS_LOOKED_AT] for cell in row.cells
        )
    ] or filled
    if len(chosen) > 1 and not all(map(split_named, chosen)):
        raise CapsightError(
            f"{file}: the data could be in the sheet {' or '.join(chosen)}. Name it with --sheet, "
            "or in data.sheet."
        )
    for name in chosen:
        header, rows = tables[name]
        rest = (row for row in rows if row.cells != header)
        for record in rows_by_name(f"{file}, sheet {name}, row", _names(header, rows), rest):
            if len(chosen) == 1 or isinstance(record, Problem):
                yield record
            else:
                yield record[0], {"split": name, **record[1]}


def _names(header: list[str], rows: list[Row]) -> list[str]:
    """Column names, by number where there is no name, and apart where two have one name."""
    widths = [len(row.cells) for row in rows[:ROWS_LOOKED_AT]]
    header = header or [""] * max(set(widths), key=widths.count)
    names = [name or f"column {place}" for place, name in enumerate(header, start=1)]
    return [f"{name} {n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def rows_by_name(
    place: str, names: list[str], rows: Iterable[Row], has_separators: bool = False
) -> Rows:
    for line, cells, has_open_quote in rows:
        origin = f"{place} {line}"
        if has_open_quote:
            yield Problem(origin, "a quote is not closed")
        elif len(cells) > len(names) and has_separators:
            cause = f"{len(cells)} cells, not {len(names)}; put quotes around the caption"
            yield Problem(origin, f"{cells[0][:60]} has {cause}")
        else:
            yield origin, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


CSV_READER = table_reader(
    "csv",
    (
        "*.csv",
        "*.tsv",
        "*.csv.gz",
        "*.tsv.gz",
        "*caption*.txt",
        *(f"{split}.txt" for split in ("train", "val", "test", "labels")),
    ),
    _delimited_rows,
    lambda _, file: not file.name.lower().endswith(".token.txt"),
    other_given_names=("*.tab", "*.txt", "*.txt.gz"),
)
XLSX_READER = table_reader("xlsx", ("*.xlsx", "*.xlsm"), _sheet_rows)
