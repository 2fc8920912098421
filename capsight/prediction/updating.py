"""Brings a store of rows up to date with a source: only new and changed images are predicted.

The store alone says what is done, so a kill at any moment loses no more than the rows in memory.
A row is removed only if its image is known to be deleted. One that cannot be reached stays.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Protocol

from capsight.config.sections.data import is_url
from capsight.data.io.locations import Location
from capsight.inference.predictor import PredictionRow
from capsight.prediction.rows import DELETED, SAME, UNREACHABLE, PendingImage
from capsight.prediction.sources import ImageListing, Item, has_version, looks_unmounted
from capsight.utils.interrupts import uninterrupted
from capsight.utils.terminal import Report

Predict = Callable[[Iterable[PendingImage]], Iterator[PredictionRow]]
ROWS_AT_A_TIME = 4096
_SECONDS_BETWEEN_WRITES, _SECONDS_BETWEEN_REPORTS = 10, 5
_TABLES = """
-- `place` is null for a row of the store that this one is to replace.
CREATE TABLE known (image TEXT PRIMARY KEY, stamp TEXT, place INTEGER);
CREATE TABLE seen (image TEXT PRIMARY KEY, version TEXT);
CREATE TABLE deleted (image TEXT PRIMARY KEY, error TEXT);
CREATE TABLE unread (stem TEXT PRIMARY KEY);
"""


class RowStore(Protocol):
    def known(self) -> Iterator[tuple[str, str | None, int]]:
        """Each row's image, its stamp unless it has an error, and a number to find it again by."""

    def remove(self, rows: list[tuple[str, int]]) -> None: ...

    def add(self, rows: list[PredictionRow]) -> None: ...

    def restamp(self, rows: list[tuple[str, str, int]]) -> None:
        """Sets new stamps on these rows, which are given as `known` lists them."""


@dataclass
class Counts:
    images: int = 0
    """The number of images in the source."""
    predicted: int = 0
    failed: int = 0
    removed: int = 0
    kept: int = 0
    """Earlier rows whose images could not be reached."""
    first_kept: str = ""

    @property
    def unchanged(self) -> int:
        return self.images - self.predicted - self.failed

    @property
    def readable(self) -> int:
        return self.images - self.failed

    def keep(self, image: str) -> None:
        self.kept, self.first_kept = self.kept + 1, self.first_kept or image


def update(
    store: RowStore,
    images: ImageListing,
    predict: Predict,
    report: Report,
    replaced: Iterable[str] = (),
) -> Counts:
    """`replaced` are the images that have rows in the store that this one is to replace."""
    # A nameless database lies on disk once it is large, so memory does not grow with the source.
    with closing(sqlite3.connect("")) as ledger:
        ledger.executescript(_TABLES)
        ledger.executemany("INSERT OR IGNORE INTO known VALUES (?, '?', NULL)", zip(replaced))
        ledger.executemany("INSERT OR REPLACE INTO known VALUES (?, ?, ?)", store.known())
        work = _Update(store, ledger, report)
        work.predict(images.items, predict)
        # A source with no readable image is more likely an unmounted disk than an emptied one.
        if work.counts.readable:
            work.remove_deleted(images.root)
    return work.counts


class _Update:
    def __init__(self, store: RowStore, ledger: sqlite3.Connection, report: Report) -> None:
        self._store, self._ledger, self._report = store, ledger, report
        self.counts = Counts()
        self._started = self._shown = time.monotonic()

    def predict(self, items: Iterator[Item], predict: Predict) -> None:
        waiting, written = list[PredictionRow](), time.monotonic()
        try:
            for row in predict(self._tasks(items)):
                self.counts.failed += "error" in row
                self.counts.predicted += "embedding" in row
                if not self._hold_back(row):
                    waiting.append(row)
                self._show_progress()
                is_due = time.monotonic() - written > _SECONDS_BETWEEN_WRITES
                if len(waiting) >= ROWS_AT_A_TIME or is_due:
                    self._write(waiting)
                    written = time.monotonic()
        finally:
            self._write(waiting)

    def remove_deleted(self, root: Location) -> None:
        listed = self._ledger.execute("SELECT image, error FROM deleted")
        while some := listed.fetchmany(ROWS_AT_A_TIME):
            self._write([{"image": image, "stamp": None, "error": error} for image, error in some])
        unseen = self._ledger.execute(
            "SELECT image, stamp, place FROM known WHERE image NOT IN (SELECT image FROM seen)"
        )
        while some := unseen.fetchmany(ROWS_AT_A_TIME):
            gone = []
            for image, stamp, place in some:
                if stamp and self._is_out_of_reach(root, image):
                    self.counts.keep(image)
                elif place is not None:
                    gone.append((image, place))
            self._store.remove(gone)
            self.counts.removed += len(gone)

    def _is_out_of_reach(self, root: Location, image: str) -> bool:
        if root.fs or is_url(image):
            return False
        path = os.path.join(root.on_disk, image)
        # A table's images are looked for under other names once their folder is missing.
        query, stem = "SELECT 1 FROM unread WHERE stem = ?", PurePosixPath(image).stem
        is_listed = self._ledger.execute(query, (stem,)).fetchone()
        return looks_unmounted(path) or bool(is_listed and not os.path.isdir(os.path.dirname(path)))

    def _known(self, image: str) -> tuple[str | None, int | None]:
        query = "SELECT stamp, place FROM known WHERE image = ?"
        return self._ledger.execute(query, (image,)).fetchone() or (None, None)

    def _hold_back(self, row: PredictionRow) -> bool:
        """A file that was not read must not take a good row's place, unless it was deleted."""
        if not (DELETED in row or UNREACHABLE in row):
            return False
        image = row["image"]
        self._ledger.execute(
            "INSERT OR IGNORE INTO unread VALUES (?)", (PurePosixPath(image).stem,)
        )
        if not self._known(image)[0]:
            return False
        if DELETED in row:
            self._ledger.execute("INSERT INTO deleted VALUES (?, ?)", (image, row["error"]))
        else:
            self.counts.keep(image)
        return True

    def _write(self, rows: list[PredictionRow]) -> None:
        """Empties the list."""
        places = ((row, self._known(row["image"])[1]) for row in rows)
        stored = [(row, place) for row, place in places if place is not None]
        with uninterrupted():
            self._store.restamp([(r["image"], r["stamp"], at) for r, at in stored if SAME in r])
            # The old row goes first: missing, it is made again, but twice it would stay.
            self._store.remove([(row["image"], at) for row, at in stored if SAME not in row])
            self._store.add([row for row in rows if SAME not in row])
            rows.clear()

    def _tasks(self, items: Iterator[Item]) -> Iterator[PendingImage]:
        ledger = self._ledger
        for item in items:
            is_local = not (isinstance(item.image, Location) and item.image.fs)
            version = item.version() if is_local else ""  # The threads ask a server.
            query = "SELECT version FROM seen WHERE image = ?"
            earlier = ledger.execute(query, (item.name,)).fetchone()
            if earlier and earlier[0] != version and isinstance(item.image, bytes):
                item = item._replace(name=f"{item.name}#{version}")  # Shards may reuse a name.
            query = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
            if not ledger.execute(query, (item.name, version)).rowcount:
                continue
            self.counts.images += 1
            self._show_progress()
            if not has_version(stamp := self._known(item.name)[0], version):
                yield PendingImage(item, stamp)

    def _show_progress(self) -> None:
        if (now := time.monotonic()) - self._shown >= _SECONDS_BETWEEN_REPORTS:
            counts, self._shown = self.counts, now
            self._report(
                f"{counts.images:,} images found, {counts.predicted:,} predicted, "
                f"{counts.failed:,} unreadable  {counts.predicted / (now - self._started):.1f} "
                "images/s"
            )
