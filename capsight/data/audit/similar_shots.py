"""Finds shots so alike that one would give the other away, such as those of one shelf."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from capsight.data.audit.neighbours import NeighbourIndex, first_places, linked, members_by_label
from capsight.utils.vectors import Rows, Vectors, unit

_LARGEST_DISTANCE = 0.24
"""The mean cosine distance at which two clusters still merge."""
_LARGEST_SHARE = 0.1
"""More of the data than this is a class, and not one scene."""
_SAME_SCENE = 0.9
_NEIGHBOURS, _MOST_CLUSTERED = 10, 4096


def similar_labels(features: Vectors) -> Rows:
    """A label for each image, by average linkage. Single linkage would chain scenes together."""
    from scipy.cluster.hierarchy import fcluster, linkage  # Only here, since it is slow to import.

    # Less their mean, or in a narrow domain such as X-rays all images would be alike.
    vectors, labels = unit(features - features.mean(axis=0)), np.arange(len(features))
    for rows in _candidates(vectors):
        distances = 1 - (vectors[rows] @ vectors[rows].T)[np.triu_indices(len(rows), 1)]
        tree = linkage(distances.clip(min=0), "average")
        heights = np.where(tree[:, 3] <= max(2, _LARGEST_SHARE * len(labels)), tree[:, 2], 2)
        found = fcluster(tree, _LARGEST_DISTANCE, "monocrit", monocrit=heights)
        labels[rows] = rows[first_places(found)]
    return labels


def same_scene(features: Vectors, is_held_out: NDArray[np.bool_]) -> dict[int, int]:
    """The nearest other image of each held-out one that is likely to show the same scene.

    A group may be cautious, since that costs little. A reported leak needs more likeness.
    """
    held, others = np.flatnonzero(is_held_out), np.flatnonzero(~is_held_out)
    if not (len(held) and len(others)):
        return {}
    vectors = unit(features - features.mean(axis=0))
    found, cosines = NeighbourIndex(vectors[others]).nearest(vectors[held], 1)
    is_same = cosines[:, 0] >= _SAME_SCENE
    return dict(zip(held[is_same].tolist(), others[found[is_same, 0]].tolist(), strict=True))


def _candidates(vectors: Vectors) -> Iterator[Rows]:
    """Sets of rows that chains of near neighbours link, each small enough to cluster."""
    found, cosines = NeighbourIndex(vectors).nearest(vectors, _NEIGHBOURS)
    rows, ranks = np.nonzero(cosines >= 1 - _LARGEST_DISTANCE)
    for chain in members_by_label(linked(len(vectors), rows, found[rows, ranks]), 2).values():
        for cell in NeighbourIndex(vectors[chain]).cells():
            parts = np.array_split(chain[cell], -(-len(cell) // _MOST_CLUSTERED))
            yield from (part for part in parts if len(part) > 1)
