"""Gathers values by key on disk, so that memory does not grow with a dataset."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Generic, TypeVar

from capsight.errors import CapsightError

Value = TypeVar("Value")


class Groups(Generic[Value]):
    """Iterates over keys in the order of their first appearance, each with all its values."""

    def __init__(self, pairs: Iterable[tuple[str, Value]]) -> None:
        # With no name, SQLite uses a temporary file that no crash can leave behind.
        self._store = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._store.close)
        rows = ((key.encode(errors="surrogatepass"), pickle.dumps(value)) for key, value in pairs)
        try:
            self._store.executescript("PRAGMA journal_mode = OFF; CREATE TABLE pairs (key, value)")
            self._store.executemany("INSERT INTO pairs VALUES (?, ?)", rows)
            self._store.executescript(
                "CREATE TABLE places AS SELECT rowid AS place FROM pairs "
                "ORDER BY min(rowid) OVER (PARTITION BY key), rowid"
            )
        except sqlite3.OperationalError as error:
            raise CapsightError(
                f"The dataset's index cannot be written ({error}). Point TMPDIR at a larger disk."
            ) from error

    def __iter__(self) -> Iterator[tuple[str, list[Value]]]:
        rows = self._store.execute(
            "SELECT key, value FROM places JOIN pairs ON pairs.rowid = place ORDER BY places.rowid"
        )
        for key, group in groupby(rows, itemgetter(0)):
            yield key.decode(errors="surrogatepass"), [pickle.loads(value) for _, value in group]
