"""What all tables share: choosing the columns, and making samples of the rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote, urlsplit

from capsight.data.digests import content_digest
from capsight.data.io.cells import (
    as_text,
    first_image_name,
    image_content,
    image_name,
    names_an_image,
)
from capsight.data.io.column_chooser import ColumnChooser, NoColumnError, Wanted
from capsight.data.io.column_names import Row
from capsight.data.io.columns import Columns
from capsight.data.io.image_finder import is_fetched
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location, matching
from capsight.data.io.split_names import split_in_cell
from capsight.data.readers.file_groups import is_shard
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.labels import Labelled, labelled_source
from capsight.data.readers.request import ByImage, Reader, Request
from capsight.data.readers.tabular.continuation import Rows, by_record
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError, TransientError

RowsOf = Callable[[Location, Request], Rows]

ROWS_LOOKED_AT = 200
_NAMES_TRIED = 12
BESIDE_THE_POINT = matching(
    *(f"*{word}*" for word in ("credit", "attribution", "licen[cs]e", "copyright", "submission")),
    *("authors.*", "sources.*"),
)
_SURELY_MEANT = matching("metadata*", "captions*")


class _NoRowsError(NoColumnError):
    pass


class TableFile:
    """One file's columns, chosen by its first rows."""

    def __init__(self, request: Request, file: Location, first: Sequence[Row]) -> None:
        self.file, self._first, self._split = file, first, request.given_split(file)
        # img2dataset keeps the images of 00001.parquet in 00001/.
        self._finder = request.finder(file, also=[file.parent / file.stem])
        self._chooser = ColumnChooser(first, request.config, file)
        self._has_copies = False

    def columns(self, wanted: Wanted, declared_label: str = "") -> Columns:
        columns = self._chooser.choose(self._finder.at_hand, wanted, declared_label)
        names = (image_name(cell) for row in self._first for cell in columns.images_of(row))
        urls = set(filter(is_fetched, names))
        # Where every URL ends in large.jpg, a file of that name says nothing.
        copies = sorted(set(map(_last_name, urls)))
        self._has_copies = len(copies) == len(urls) and any(
            map(self._finder.has, copies[:_NAMES_TRIED])
        )
        return columns

    def for_another(self, request: Request, file: Location) -> "TableFile":
        """A file with the same columns."""
        other = TableFile(request, file, self._first)
        other._has_copies = self._has_copies
        return other

    def finding(self, labelled: bool, declared_label: str = "") -> Finding | None:
        """What a table holds, or None if it is about something other than images."""
        evidence = Evidence.NONE
        try:
            if not self._lists_images():
                return None
            columns = self.columns("labels" if labelled else None, declared_label)
            evidence = Evidence.LABELS if columns.labels else Evidence.CAPTIONS
            evidence = Evidence.NONE if columns.is_doubtful else evidence
        except NoColumnError:
            pass
        except TransientError:
            raise
        except CapsightError:  # Two columns would do. Reading it will ask which.
            evidence = Evidence.LABELS if labelled else Evidence.CAPTIONS
        why = f"{self.file.name} is a table of images"
        return Finding(Evidence.NONE if BESIDE_THE_POINT(self.file.name) else evidence, why)

    def _lists_images(self) -> bool:
        """An id or a name alone does not show that."""
        rows = self._first[:_NAMES_TRIED]
        if any(names_an_image(cell) for row in rows for cell in row.values()):
            return True
        try:
            image = self._chooser.image(self._finder.at_hand)
        except TransientError:
            raise
        except CapsightError as error:
            return not isinstance(error, NoColumnError) and self._chooser.has_usual_captions()
        names = [first_image_name(row.get(image)) for row in rows]
        return self._chooser.has_usual_captions() or any(map(self._finder.has, names))

    def samples(self, columns: Columns, rows: Rows) -> Iterator[Labelled | Problem]:
        for record in by_record(columns, rows):
            if isinstance(record, Problem):
                yield record
                continue
            images = [
                (*entry, cell) for entry in record for cell in self._images(columns, entry[1])
            ]
            if len(images) < 2:
                yield self._sample(columns, *(images[0] if images else (*record[0], "")))
                continue
            found = [self._sample(columns, *image) for image in images]
            yield from (problem for problem in found if isinstance(problem, Problem))
            distinct = {row[0].key: row for row in reversed(found) if not isinstance(row, Problem)}
            for sample, labels in reversed(distinct.values()):
                yield sample._replace(group=sample.group or min(distinct)), labels

    def _images(self, columns: Columns, row: Row) -> list[Any]:
        cells, whole = columns.images_of(row), row.get(columns.image)
        is_one_name = len(cells) > 1 and not columns.more_images and isinstance(whole, str)
        return [whole] if is_one_name and self._finder.has(image_name(whole)) else cells

    def _sample(self, columns: Columns, origin: str, row: Row, cell: Any) -> Labelled | Problem:
        name, content = image_name(cell), image_content(cell)
        if content and (not name or isinstance(cell, bytes)):
            # By its content, so that it keeps its split wherever its row moves.
            name = f"{content_digest(content):016x}"

        if (status := as_text(row.get("status"))).startswith("failed_to_"):
            return Problem(origin, f"img2dataset marked it {status}", loses_image=False)
        if not name:
            return Problem(origin, f"its {columns.image} is empty")
        stated = columns.split_of(row)
        split = split_in_cell(stated, "train", origin) if stated else self._split
        if self._has_copies and is_fetched(name) and self._finder.has(_last_name(name)):
            name = _last_name(name)
        image = content or self._finder.find(name, split)
        split = split or (isinstance(image, Location) and self._finder.split_of(image)) or "train"
        try:
            labels = columns.labels_of(row)
        except ValueError as error:
            return Problem(origin, f"{name}: {error}")
        return Sample(
            name,
            image,
            origin,
            split,
            columns.captions_of(row),
            id=columns.id_of(row),
            group=columns.group_of(row),
            columns=columns.others_of(row),
        ), labels


def _last_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def without_labels(rows: Iterator[Labelled | Problem]) -> Iterator[Record]:
    return (row if isinstance(row, Problem) else row[0] for row in rows)


def named_source(
    format: str,
    request: Request,
    columns: Columns,
    rows: Iterator[Labelled | Problem],
    classes: Sequence[str] = (),
) -> Source:
    """A source of rows that name their images, rather than hold them."""
    if columns.labels:
        given = classes or (columns.labels if columns.are_flags else ())
        source = labelled_source(format, rows, request.files, given)
    else:
        images = ByImage(without_labels(rows))
        source = Source(format, images, images.splits or frozenset({"train"}), request.files)
    return described(source, columns)


def described(source: Source, columns: Columns) -> Source:
    notes = {"columns": str(columns)}
    return replace(source, notes=notes, is_captioned_too=columns.is_captioned_too)


def table_reader(
    format: str,
    names: Sequence[str],
    rows_of: RowsOf,
    may_be: Callable[[Inventory, Location], bool] = lambda *_: True,
    other_given_names: Sequence[str] = (),
) -> Reader:
    """`may_be` passes over the files of other formats that have such names."""

    def opened(request: Request, file: Location) -> tuple[TableFile, Rows]:
        head = list(islice(rows := rows_of(file, request), ROWS_LOOKED_AT))
        first = [row[1] for row in head if not isinstance(row, Problem)]
        if not first:
            cause = f"{head[0]}" if head else f"{file}: no row in it names an image"
            raise (NoColumnError if head else _NoRowsError)(
                f"{cause}. It needs a column of images, and one of captions or labels."
            )
        return TableFile(request, file, first), chain(head, rows)

    def claims(inventory: Inventory) -> Iterator[Claim]:
        def judge(file: Location) -> Finding | None:
            if not may_be(inventory, file):
                return None
            request, found = Request.for_file(file, inventory), None
            with suppress(NoColumnError):
                found = opened(request, file)[0].finding(inventory.labelled)
            is_meant = inventory.given or _SURELY_MEANT(file.name)
            return found or (Finding(Evidence.NONE, "") if is_meant else None)

        patterns = (*names, *(other_given_names if inventory.given else ()))
        return inventory.claims(patterns, judge, preferred="metadata.*")

    def read(request: Request) -> Source:
        def with_rows() -> Iterator[tuple[TableFile, Rows]]:
            for file in request.files:
                try:
                    yield opened(request, file)
                except _NoRowsError:
                    if not is_shard(file.name) or any(
                        islice(numbered_lines(file, request.config.encoding), 1, 2)
                    ):
                        raise

        table, rows = next(tables := with_rows(), None) or opened(request, request.files[0])
        columns = table.columns("labels" if request.labelled else None)

        def all_rows() -> Iterator[Labelled | Problem]:
            yield from table.samples(columns, rows)
            for other, sibling in tables:
                wanted: Wanted = "labels" if columns.labels else "captions"
                yield from other.samples(other.columns(wanted), sibling)

        return named_source(format, request, columns, all_rows())

    return Reader(read, claims=claims)
