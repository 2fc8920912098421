"""An index of a million vectors, against exact scans: LanceDB's, and NumPy's in memory."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsight.search.index import IndexStore
from capsight.search.index_reader import Index

_ROWS, _WIDTH, _QUERIES, _AT_A_TIME = 1_000_000, 384, 200, 50_000
Vectors = NDArray[np.float32]


def clustered(count: int) -> Vectors:
    """Topics, subtopics of unequal sizes, and noise as strong as each. Variances follow 1/k."""
    random, spectrum = (
        np.random.default_rng(0),
        (np.arange(1, _WIDTH + 1) ** -0.5).astype(np.float32),
    )

    def drawn(rows: int) -> Vectors:
        return random.standard_normal((rows, _WIDTH), np.float32) * spectrum

    centres = drawn(1) / 2 + drawn(100)[random.integers(100, size=10_000)] + drawn(10_000)
    sizes, turn = random.lognormal(0, 1.5, len(centres)), np.linalg.qr(drawn(_WIDTH))[0]
    vectors = np.empty((count, _WIDTH), np.float32)
    for part in np.array_split(vectors, count // _AT_A_TIME):
        part[:] = (
            centres[random.choice(len(centres), len(part), p=sizes / sizes.sum())]
            + drawn(len(part))
        ) @ turn
        part /= np.linalg.norm(part, axis=1, keepdims=True)
    return vectors


def nearest(index: Index, query: Vectors, kind: str, exact: bool = False) -> set[int]:
    rows, _ = index.nearest(query, 10, np.ones(len(index), bool), kind, exact)
    return set(map(int, index.names.take(rows).to_pylist()))


def measure(_: Path, scratch: Path) -> dict[str, Any]:
    vectors, queries = np.split(clustered(_ROWS + _QUERIES), [_ROWS])
    started, store = time.perf_counter(), IndexStore(scratch, "digest", _WIDTH)
    for start in range(0, _ROWS, _AT_A_TIME):
        store.add(
            [
                {"image": str(n), "stamp": "", "embedding": vectors[n]}
                for n in range(start, start + _AT_A_TIME)
            ]
        )
    store.finish({"model": "none", "source": "generated", "root": ""}, print, lambda: None)
    built, index = time.perf_counter() - started, Index(scratch, "digest")

    def timed(search: Callable[[Vectors], Any], count: int) -> tuple[list[Any], float]:
        found, seconds = [], []
        for query in queries[:count]:
            started = time.perf_counter()
            found.append(search(query))
            seconds.append(time.perf_counter() - started)
        return found, 1000 * statistics.median(seconds)

    exact, in_memory = timed(lambda item: np.argpartition(vectors @ item, -10)[-10:], _QUERIES)
    near, indexed = timed(lambda item: nearest(index, item, "images"), _QUERIES)
    scanned = timed(lambda item: nearest(index, item, "images", exact=True), 10)[1]
    hits = [len(set(value) & found) for value, found in zip(exact, near, strict=True)]
    milliseconds = {"index": indexed, "LanceDB's scan": scanned, "NumPy's scan": in_memory}
    return {"recall": statistics.mean(hits) / 10, "ms": milliseconds, "seconds to build": built}
