"""Gathers the ids and columns of a source's images as they pass, and keeps them apart."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from capsight.data.column_types import as_json
from capsight.data.records import write_records
from capsight.prediction.sources import ImageListing, Item
from capsight.utils.charsets import valid_text


class SourceRecords:
    """A source's ids and columns, spooled to disk so that memory does not grow."""

    def __init__(self, source: ImageListing) -> None:
        self._source, self._count = source, 0
        self._spool = tempfile.SpooledTemporaryFile(2**20, "w+")  # noqa: SIM115
        self.listing = source._replace(items=self._noting(source.items))
        """The source, to be gone through before `write`."""

    def write(self, path: Path) -> None:
        """Writes the table of records, or removes it if the source has none."""
        with self._spool:
            for _ in () if self._count else self._noting(self._source.rows_beside()):
                pass
            if self._count:
                write_records(path, self._rows)
            else:
                path.unlink(missing_ok=True)

    def _noting(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if (row := item.sample) and (row.id is not None or row.columns):
                name = None if row.id is None else valid_text(str(row.id))
                record = {"image": item.name, "id": name, "columns": as_json(row.columns)}
                print(json.dumps(record), file=self._spool)
                self._count += 1
            yield item._replace(sample=None)

    def _rows(self) -> Iterator[dict[str, Any]]:
        self._spool.seek(0)
        return map(json.loads, self._spool)
