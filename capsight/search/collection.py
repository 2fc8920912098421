"""What a search runs on: embedded images with their records, in an index or in memory."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capsight.search.filters import Mask, as_mask
from capsight.utils.vectors import Rows, Vectors

Ranked = tuple[Rows, Vectors]
"""Rows and their cosines, the nearest first."""
_LONGEST_NAME = 200
"""A longer cell is a description, which nobody types whole."""


class Collection(ABC):
    names: pa.Array
    """Each image's name in its source."""
    stamps: pa.Array
    """What each row was made from. It ends in the digest of the image's bytes."""
    records: pa.Table | None = None
    """Each image's `id` and `columns`, if its source is a table."""

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """The columns that a filter can name."""
        if self.records is None:
            return {}
        cells = self.records.flatten()
        found = {
            name.removeprefix("columns."): cells[name] for name in reversed(cells.column_names)
        }
        ordered = reversed(found.items())
        return {
            name: cell.combine_chunks() for name, cell in ordered if cell.null_count < len(self)
        }

    def with_name(self, text: str) -> tuple[Mask, Mask]:
        """The rows whose id is this text, and those with any cell that is. Case is ignored."""
        is_id, is_any = np.zeros((2, len(self)), bool)
        wanted = pc.utf8_lower(" ".join(text.split()))
        for name, cells in self._lower_case.items() if len(text) <= _LONGEST_NAME else ():
            if (number := pc.index(cells.dictionary, wanted).as_py()) >= 0:
                is_any |= (found := as_mask(pc.equal(cells.indices, number)))
                is_id |= found & (name == "id")
        return is_id, is_any

    def with_words(self, text: str) -> Mask:
        """The rows whose cells have all the words of this text."""
        return np.zeros(len(self), bool)

    def row_of(self, name: str) -> int | None:
        """The row with this id, or whose image has this name or path."""
        known = [self.columns["id"]] if "id" in self.columns else []
        for cells, wanted in [*((ids, name) for ids in known), (self.names, self.name_at(name))]:
            if (row := pc.index(cells, wanted).as_py()) >= 0:
                return row
        return None

    def nearest(self, query: Vectors, count: int, among: Mask, kind: str, exact: bool) -> Ranked:
        """`kind` says what the query is: `images` or `texts`."""
        rows = np.flatnonzero(among)
        return best(rows, self.scores(rows, query), count)

    @abstractmethod
    def scores(self, rows: Rows, query: Vectors) -> Vectors: ...

    @abstractmethod
    def vector(self, row: int) -> Vectors: ...

    @abstractmethod
    def thumbnails(self, rows: Rows) -> list[bytes | None]:
        """What copies are told by. None where it is not known."""

    @abstractmethod
    def place_of(self, name: str) -> str:
        """The path or URL of the image with this name."""

    def name_at(self, place: str) -> str:
        return place.removeprefix(self.place_of(""))

    @cached_property
    def _lower_case(self) -> dict[str, pa.DictionaryArray]:
        texts = {name: cells for name, cells in self.columns.items() if cells.type == pa.string()}
        return {
            name: pc.utf8_lower(pc.utf8_trim_whitespace(cells)).dictionary_encode()
            for name, cells in texts.items()
        }


def best(rows: Rows, scores: Vectors, count: int) -> Ranked:
    """Equal scores keep their rows' order, so that pages neither repeat nor skip one."""
    if count < len(scores):
        is_near = scores >= np.partition(scores, -count)[-count]
        rows, scores = rows[is_near], scores[is_near]
    order = np.lexsort((rows, -scores))[:count]
    return rows[order], scores[order]
