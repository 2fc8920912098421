"""A row for each caption or image: CSV, TSV, JSON Lines, or a JSON list."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.io import columns
from capsight.data.io.delimited import Table
from capsight.data.io.json_files import JsonFile, parse_record
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.data.readers.request import ByImage, Reader, Request, split_in_cell
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError
from capsight.utils.charsets import decode

CSV_NAMES = ("*.csv", "*.tsv", "*.csv.gz", "*.tsv.gz", "captions*.txt")
JSONL_NAMES = ("*.jsonl", "*.ndjson", "*.jsonl.gz")
_ROWS_LOOKED_AT = 200

_Rows = Iterator[tuple[str, Mapping[str, Any]] | Problem]


def read_csv(request: Request) -> Source:
    return _read(request, "csv", _delimited_rows)


def read_jsonl(request: Request) -> Source:
    return _read(request, "jsonl", _json_rows)


def lists_images(file: Location, config: SourceConfig) -> bool:
    """Whether a table that was come upon in a folder is meant, and is not about something else."""
    rows = _json_rows if file.suffix in (".jsonl", ".ndjson", ".json") else _delimited_rows
    if file.stem.lower().startswith(("metadata", "captions")):
        return True
    try:
        first = [row[1] for row in islice(rows(file, config), 20) if not isinstance(row, Problem)]
    except CapsightError:
        return True  # It may be meant, so its fault is reported.
    # An id or a name alone does not make it one.
    has_captions = any(columns.usual_captions(row, config) for row in first) and bool(
        config.image_column or columns.image_columns(list(first[0]), first)
    )
    return has_captions or any(columns.names_an_image(cell) for r in first for cell in r.values())


def _read(request: Request, format: str, rows: Callable[[Location, SourceConfig], _Rows]) -> Source:
    parts = (_samples(request, file, rows(file, request.config)) for file in request.files)
    images = ByImage(chain.from_iterable(parts))
    return Source(format, images, images.splits, request.files)


def _samples(request: Request, file: Location, rows: _Rows) -> Iterator[Record]:
    head = list(islice(rows, _ROWS_LOOKED_AT))
    first = [row[1] for row in head if not isinstance(row, Problem)]
    if not first:
        cause = f"{head[0]}" if head else f"{file}: no row in it names an image"
        raise CapsightError(f"{cause}. It needs a column of images and a column of captions.")
    names = list(dict.fromkeys(name for row in first for name in row))
    chosen = columns.choose_columns(names, first, request.config, file)
    finder, default = request.finder(file), request.split_of(file)
    for entry in chain(head, rows):
        if isinstance(entry, Problem):
            yield entry
            continue
        origin, row = entry
        cell = row.get(chosen.image)
        if name := columns.image_name(cell.get("path") if isinstance(cell, dict) else cell):
            split = split_in_cell(columns.as_text(row.get(chosen.split or "")), default, origin)
            yield Sample(name, finder.find(name), origin, split, chosen.captions_of(row))
        else:
            yield Problem(origin, f"its {chosen.image} is empty")


def _delimited_rows(file: Location, config: SourceConfig) -> _Rows:
    is_heading = partial(columns.heads_a_column, config=config)
    table = Table(file, config.encoding, is_heading, columns.names_an_image)
    if not table.first_rows:
        return
    widths = [len(row.cells) for row in table.first_rows]
    header = table.header or [""] * max(set(widths), key=widths.count)
    # By number where there is no name, and apart where two have one name.
    names = [name or f"column {place}" for place, name in enumerate(header, start=1)]
    names = [f"{name} {n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
    for line, cells, has_open_quote in table.rows():
        origin = f"{file}, line {line}"
        if has_open_quote:
            yield Problem(origin, "a quote is not closed")
        elif len(cells) > len(names):
            cause = f"{len(cells)} cells, not {len(names)}; put quotes around the caption"
            yield Problem(origin, f"{cells[0][:60]} has {cause}")
        else:
            yield origin, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _json_rows(file: Location, config: SourceConfig) -> _Rows:
    lines = (entry for entry in numbered_lines(file, config.encoding) if entry[1].strip())
    if is_a_list(file, config):
        items = enumerate(JsonFile(file, config.encoding).items(""))
        yield from (_object(f"{file}, item {index}", item) for index, item in items)
        return
    for number, line in lines:
        origin = f"{file}, line {number}"
        try:
            yield _object(origin, parse_record(line.rstrip(", \t"), origin))
        except CapsightError as error:
            yield Problem(origin, str(error).removeprefix(f"{origin}: "))


def is_a_list(file: Location, config: SourceConfig) -> bool:
    texts = (text.lstrip() for text in decode(file.pieces, file, config.encoding))
    return next(filter(None, texts), "").startswith("[")


def _object(origin: str, item: Any) -> tuple[str, Mapping[str, Any]] | Problem:
    return (origin, item) if isinstance(item, dict) else Problem(origin, "it is not a JSON object")


CSV_READER, JSONL_READER = Reader(read_csv), Reader(read_jsonl)
