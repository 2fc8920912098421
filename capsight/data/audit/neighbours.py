"""Nearest neighbours by cosine, without comparing all pairs of a large set."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from capsight.utils.vectors import Rows, Vectors, unit

_ONE_CELL, _CELLS_PROBED = 4096, 6
_SAMPLES_PER_CELL, _SCORES_AT_A_TIME = 40, 2**22


class NeighbourIndex:
    """An inverted file over k-means cells. A small set is one cell, and is searched exactly."""

    def __init__(self, vectors: Vectors) -> None:
        self._vectors, self._centres = vectors, vectors[:1]
        if len(vectors) > _ONE_CELL:
            from sklearn.cluster import KMeans  # Only here, since it is slow to import.

            cells = math.isqrt(len(vectors))
            sample = vectors[:: max(1, cells // _SAMPLES_PER_CELL)]
            means = KMeans(cells, init="random", n_init=1, max_iter=10, random_state=0)
            self._centres = unit(means.fit(sample).cluster_centers_)
        self._members = members_by_label(_best(vectors, self._centres, 1)[0][:, 0])

    def cells(self) -> list[Rows]:
        return list(self._members.values())

    def nearest(self, queries: Vectors, count: int) -> tuple[Rows, Vectors]:
        """Each query's nearest rows, and their cosines. A missing neighbour has a cosine of -1."""
        rows = np.zeros((len(queries), count), np.int64)
        cosines = np.full(rows.shape, -1, np.float32)
        probed = _best(queries, self._centres, _CELLS_PROBED)[0]
        for cell, places in members_by_label(probed.ravel()).items():
            if (members := self._members.get(cell)) is not None:
                asking = places // probed.shape[1]
                found, scores = _best(queries[asking], self._vectors[members], count)
                merged = np.hstack([cosines[asking], scores])
                order = np.argsort(-merged, axis=1, kind="stable")[:, :count]
                cosines[asking] = np.take_along_axis(merged, order, 1)
                rows[asking] = np.take_along_axis(
                    np.hstack([rows[asking], members[found]]), order, 1
                )
        return rows, cosines


def _best(queries: Vectors, candidates: Vectors, count: int) -> tuple[Rows, Vectors]:
    count, step = min(count, len(candidates)), max(1, _SCORES_AT_A_TIME // len(candidates))
    places = np.empty((len(queries), count), np.int64)
    best = np.empty(places.shape, np.float32)
    for start in range(0, len(queries), step):
        block, scores = slice(start, start + step), queries[start : start + step] @ candidates.T
        places[block] = np.argpartition(scores, -count, axis=1)[:, -count:]
        best[block] = np.take_along_axis(scores, places[block], 1)
    return places, best


def members_by_label(labels: NDArray[Any], at_least: int = 1) -> dict[int, Rows]:
    """The places of each label that occurs so often."""
    order = np.argsort(labels, kind="stable")
    found, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    return {
        int(found[at]): order[starts[at] : starts[at] + sizes[at]]
        for at in np.flatnonzero(sizes >= at_least)
    }


def linked(count: int, first: Rows, second: Rows) -> Rows:
    """A label for each of so many rows, shared by those that a chain of these pairs links."""
    graph = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def first_places(labels: NDArray[Any]) -> Rows:
    """For each row, the place of the first row with its label."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first[inverse]


def merged(*labellings: NDArray[Any]) -> Rows:
    """Labels under which rows that share a label in any of the labellings are together."""
    count, firsts = len(labellings[0]), np.concatenate(list(map(first_places, labellings)))
    return linked(count, np.tile(np.arange(count), len(labellings)), firsts)


def in_unflagged_group(groups: Rows, is_flagged: Sequence[bool]) -> NDArray[np.bool_]:
    """For each row, whether no row of its group is flagged."""
    return ~np.isin(groups, groups[list(is_flagged)])
