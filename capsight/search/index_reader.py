"""An index opened for searching, with its names and records in memory."""

import math
import posixpath
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capsight.config.sections.data import is_url
from capsight.data.records import RECORDS, read_records
from capsight.errors import CapsightError, printable
from capsight.search.coarse_scan import CoarseScan
from capsight.search.collection import Collection, Ranked, best
from capsight.search.filters import Mask
from capsight.search.index import (
    connect,
    explained_damage,
    images_root,
    read_index_header,
    unfinished,
    verify_checksums,
)
from capsight.search.tuning import TOP, search
from capsight.utils.vectors import Rows, Vectors

_SCANNED_BELOW = 2000
"""So few rows are read and scored sooner than their clusters are searched."""
_MOST_BYTES_IN_MEMORY, _RESCORED = 2**30, 500
_MOST_CANDIDATES, _ROWS_AT_A_TIME, _MOST_WORD_MATCHES = 1000, 16_384, 1000


class Index(Collection):
    def __init__(self, folder: Path, digest: str, original: Path | None = None) -> None:
        """`digest` is the searching model's. `original` is the index that `folder` is a copy of."""
        self._header = header = read_index_header(folder)
        self._folder = original or folder
        if "table" not in header:
            raise unfinished(self._folder)
        if header["model_digest"] != digest:
            raise CapsightError(
                f"The index {self._folder} was made by {printable(header['model'])}, whose "
                "embeddings do not compare with this model's. Search with that one, or index with "
                "this."
            )
        self._tuning = header["tuning"] if "clusters" in (header["tuning"] or {}) else None
        if not header["tuning"]:  # All of it is read anyway.
            verify_checksums(folder, header)
        with explained_damage(self._folder):
            self._table = (database := connect(folder)).open_table(header["table"])
            self._words = header.get("words") and database.open_table(header["words"])
            wanted = ["id", "image", "stamp"]
            rows = self._table.search().select(wanted).with_row_id(True).limit(None).to_arrow()
        # By id, so that a row is found by bisection.
        order = np.argsort(ids := rows["id"].to_numpy())
        self._ids, self._addresses = ids[order], rows["_rowid"].to_numpy()[order]
        self.names, self.stamps = (rows[key].take(order).combine_chunks() for key in wanted[1:3])
        self._vectors: Vectors | None = None
        self._coarse: CoarseScan | None = None
        if not header["tuning"]:
            self.load_vectors()
        if records := read_records(folder / RECORDS, "Run `capsight index` again."):
            places = pc.index_in(self.names, records["image"].combine_chunks())
            self.records = records.drop_columns("image").take(places)

    def load_vectors(self) -> None:
        """Loads the vectors: for texts, a scan in memory is faster than the clusters."""
        with explained_damage(self._folder):
            width = self._table.schema.field("vector").type.list_size
            if self._vectors is not None or 4 * width * len(self) > _MOST_BYTES_IN_MEMORY:
                return
            vectors = np.empty((len(self), width), np.float32)
            scan = self._table.search().select(["id", "vector"]).limit(None)
            for batch in scan.to_batches(_ROWS_AT_A_TIME):
                vectors[self._rows_of(batch["id"])] = _matrix(pa.chunked_array([batch["vector"]]))
        self._vectors = vectors
        self._coarse = CoarseScan(vectors) if self._header["tuning"] else None

    def nearest(self, query: Vectors, count: int, among: Mask, kind: str, exact: bool) -> Ranked:
        if self._coarse and not exact:
            rows = np.flatnonzero(among)
            rows, _ = best(rows, self._coarse.scores(query)[rows], _RESCORED + 2 * count)
            return best(rows, self.scores(rows, query), count)
        if self._vectors is not None or (selected := int(among.sum())) < _SCANNED_BELOW:
            return super().nearest(query, count, among, kind, exact)
        # With a filter, so many candidates that about twice the count pass it.
        is_all, count = selected == len(self), min(count, selected)
        candidates = count if is_all else math.ceil(2 * count * len(self) / selected)
        probes = None if exact else self._probes(kind, candidates)
        for tried in (
            dict.fromkeys([probes, None]) if is_all or candidates <= _MOST_CANDIDATES else ()
        ):
            with explained_damage(self._folder):
                found = search(self._table, query, candidates, tried)
            rows, scores = self._rows_of(found["id"]), 1 - found["_distance"].to_numpy()
            if among[rows].sum() >= count:
                return best(rows[among[rows]], scores[among[rows]], count)
            if not is_all:
                break
        return super().nearest(query, count, among, kind, exact)

    def scores(self, rows: Rows, query: Vectors) -> Vectors:
        if self._vectors is not None:
            is_few = len(rows) < len(self) / 4
            return self._vectors[rows] @ query if is_few else (self._vectors @ query)[rows]
        parts = np.array_split(rows, math.ceil(len(rows) / _ROWS_AT_A_TIME)) if len(rows) else ()
        each = (_matrix(self._read("vector", part)) @ query for part in parts)
        return np.concatenate([np.empty(0, np.float32), *each])

    def vector(self, row: int) -> Vectors:
        return _matrix(self._read("vector", np.array([row])))[0]

    def thumbnails(self, rows: Rows) -> list[bytes | None]:
        if not len(rows) or "thumbnail" not in self._fields:
            return [None] * len(rows)
        return self._read("thumbnail", rows).to_pylist()

    def with_words(self, text: str) -> Mask:
        from lancedb.query import FullTextOperator, MatchQuery

        mask = np.zeros(len(self), bool)
        if self._words:
            query = MatchQuery(text, "text", operator=FullTextOperator.AND)
            with explained_damage(self._folder):
                found = self._words.search(query).select(["id", "_score"])
                ids = found.limit(_MOST_WORD_MATCHES).to_arrow()["id"]
            mask[self._rows_of(ids)] = True
        return mask

    def place_of(self, name: str) -> str:
        return name if is_url(name) else posixpath.join(self._root, name)

    @cached_property
    def _root(self) -> str:
        return images_root(self._folder, self._header, self.names[:100].to_pylist())

    @cached_property
    def _fields(self) -> list[str]:
        return self._table.schema.names

    def _rows_of(self, ids: pa.ChunkedArray) -> Rows:
        """A record may be of an image that could not be read, which has no row."""
        rows = self._ids.searchsorted(wanted := ids.to_numpy()).clip(max=len(self) - 1)
        return rows[self._ids[rows] == wanted]

    def _read(self, column: str, rows: Rows) -> pa.ChunkedArray:
        with explained_damage(self._folder):
            taken = self._table.take_row_ids(self._addresses[rows].tolist())
            return taken.select([column]).to_arrow()[column]

    def _probes(self, kind: str, top: int) -> int | None:
        """The clusters to read, or None for an exact scan, if it is not tuned for the query."""
        if not (self._tuning and (probes := self._tuning["probes"].get(kind))):
            return None
        probes = math.ceil(probes * max(1, top / (2 * TOP)))
        return probes if probes < self._tuning["clusters"] else None


def _matrix(vectors: pa.ChunkedArray) -> Vectors:
    return vectors.combine_chunks().flatten().to_numpy().reshape(-1, vectors.type.list_size)
