"""Brings a store of rows up to date with a source: only new and changed images are predicted.

The store alone says what is done, so a kill at any moment loses no more than the rows in memory.
"""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from capsight.data.io.locations import Location
from capsight.prediction.predictor import Row, Task
from capsight.prediction.sources import Item
from capsight.utils.interrupts import uninterrupted
from capsight.utils.terminal import Report

Predict = Callable[[Iterable[Task]], Iterator[list[Row]]]
ROWS_AT_A_TIME = 4096
_SECONDS_BETWEEN_WRITES, _SECONDS_BETWEEN_REPORTS = 10, 5


class Store(Protocol):
    def known(self) -> Iterator[tuple[str, str | None, int]]:
        """Each row's image and stamp, and a number by which to find it again."""

    def remove(self, rows: list[tuple[str, int]]) -> None: ...

    def add(self, rows: list[Row]) -> None: ...


@dataclass
class Counts:
    images: int = 0
    """In the source."""
    predicted: int = 0
    failed: int = 0
    removed: int = 0

    @property
    def unchanged(self) -> int:
        return self.images - self.predicted - self.failed


def update(
    store: Store, items: Iterator[Item], predict: Predict, report: Report, follows_deletions: bool
) -> Counts:
    # A nameless database lies on disk once it is large, so memory does not grow with the source.
    with closing(sqlite3.connect("")) as ledger:
        ledger.execute("CREATE TABLE known (image TEXT PRIMARY KEY, stamp TEXT, place INTEGER)")
        ledger.execute("CREATE TABLE seen (image TEXT PRIMARY KEY, stamp TEXT)")
        ledger.executemany("INSERT OR REPLACE INTO known VALUES (?, ?, ?)", store.known())
        counts, waiting = Counts(), list[Row]()
        progress = _Progress(counts, report)

        def write() -> None:
            found = (
                ledger.execute("SELECT image, place FROM known WHERE image = ?", (row["image"],))
                for row in waiting
            )
            with uninterrupted():
                # The old row goes first: missing, it is made again, but twice it would stay.
                store.remove([own for rows in found for own in rows])
                store.add(waiting)
                waiting.clear()

        written = time.monotonic()
        try:
            for rows in predict(_tasks(ledger, items, progress)):
                waiting += rows
                failed = sum("error" in row for row in rows)
                counts.failed, counts.predicted = (
                    counts.failed + failed,
                    counts.predicted + len(rows) - failed,
                )
                progress.show()
                if (
                    len(waiting) >= ROWS_AT_A_TIME
                    or time.monotonic() - written > _SECONDS_BETWEEN_WRITES
                ):
                    write()
                    written = time.monotonic()
        finally:
            if waiting:
                write()
        # An empty source is more likely an unmounted disk than a wish to delete everything.
        if follows_deletions and counts.images:
            gone = ledger.execute(
                "SELECT image, place FROM known WHERE image NOT IN (SELECT image FROM seen)"
            )
            while some := gone.fetchmany(ROWS_AT_A_TIME):
                store.remove(some)
                counts.removed += len(some)
    return counts


class _Progress:
    def __init__(self, counts: Counts, report: Report) -> None:
        self.counts, self._report = counts, report
        self._started = self._shown = time.monotonic()

    def show(self) -> None:
        if (now := time.monotonic()) - self._shown >= _SECONDS_BETWEEN_REPORTS:
            own, self._shown = self.counts, now
            self._report(
                f"{own.images:,} images found, {own.predicted:,} predicted, {own.failed:,} "
                f"unreadable  {own.predicted / (now - self._started):.1f} images/s"
            )


def _tasks(
    ledger: sqlite3.Connection, items: Iterator[Item], progress: _Progress
) -> Iterator[Task]:
    for item in items:
        is_local = not (isinstance(item.image, Location) and item.image.fs)
        stamp = item.stamp() if is_local else None  # A server is asked by the threads.
        earlier = ledger.execute("SELECT stamp FROM seen WHERE image = ?", (item.name,)).fetchone()
        if earlier and earlier[0] != stamp:
            item = item._replace(name=f"{item.name}#{stamp}")  # Shards may reuse a name.
        if not ledger.execute(
            "INSERT OR IGNORE INTO seen VALUES (?, ?)", (item.name, stamp)
        ).rowcount:
            continue
        progress.counts.images += 1
        progress.show()
        (known,) = ledger.execute(
            "SELECT stamp FROM known WHERE image = ?", (item.name,)
        ).fetchone() or (None,)
        if known is None or known != stamp:
            yield Task(item, known)
