"""Searches a LanceDB table, and finds how many of its clusters a search must read."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from capsight.utils.vectors import Vectors, unit

TOP = 10
"""The number of results for which the probes are chosen."""
_QUERIES_TRIED, _FEWEST_PROBES, _IMAGES_MIXED = 100, 16, 8
_WANTED_RECALL = 0.995
"""Real queries do worse than those tried: at 0.98 for these, they may get 0.9."""
_REFINED = 20
"""Candidates scored exactly for each result. To a text, 8 bits cannot tell similar shots apart."""


def search(table: Any, query: Vectors, top: int, probes: int | None) -> pa.Table:
    """The nearest rows. Without `probes`, it is an exact scan."""
    found = table.search(query).distance_type("cosine").select(["id", "image", "_distance"])
    found = found.nprobes(probes).refine_factor(_REFINED) if probes else found.bypass_vector_index()
    return found.limit(top).to_arrow()


def cluster(table: Any) -> int:
    """Builds an IVF index. Gives the number of its clusters."""
    from lancedb.index import IvfSq

    clusters = math.isqrt(table.count_rows())
    settings = IvfSq("cosine", clusters, max_iterations=20, sample_rate=64)
    table.create_index("vector", config=settings, replace=True)
    return clusters


def tuned(table: Any, clusters: int, texts: Vectors | None) -> dict[str, Any]:
    """The fewest probes at which each kind of query finds nearly all its nearest, and the recall.

    Texts lie far from every image, so their neighbours are spread over many more clusters.
    """
    kinds = {"images": _unseen_images(table)}
    kinds |= {} if texts is None else {"texts": unit(texts)}
    lowest, probes, recall = _lowest_scores(table, kinds), dict[str, int | None](), {}
    for kind, queries in kinds.items():
        probes[kind], recall[kind], tried = None, 1.0, _FEWEST_PROBES
        while tried < clusters:
            if (share := _recall(table, queries, lowest[kind], tried)) >= _WANTED_RECALL:
                probes[kind], recall[kind] = tried, share
                break
            tried = math.ceil(1.5 * tried)
    return {"clusters": clusters, "probes": probes, "recall": recall}


def _unseen_images(table: Any) -> Vectors:
    """Queries that are spread as the images are, but lie near none of them.

    An indexed image would be too easy a query: it finds its own burst of similar shots at once.
    """
    random, rows = np.random.default_rng(0), table.count_rows()
    places = random.choice(rows, min(rows, _QUERIES_TRIED * _IMAGES_MIXED), replace=False)
    column = table.take_offsets(places.tolist()).select(["vector"]).to_arrow()["vector"]
    sample = np.stack(column.to_numpy(zero_copy_only=False))
    mixed = random.integers(len(sample), size=(_QUERIES_TRIED, _IMAGES_MIXED))
    centre = sample.mean(axis=0)
    return unit(centre + (sample - centre)[mixed].sum(axis=1) / math.sqrt(_IMAGES_MIXED))


def _recall(table: Any, queries: Vectors, lowest: Vectors, probes: int) -> float:
    """Measures recall by score, so that a copy of an image counts as much as the image."""
    hits = 0
    for query, bound in zip(queries, lowest, strict=True):
        scores = 1 - search(table, query, TOP, probes)["_distance"].to_numpy()
        hits += int((scores >= bound - 1e-6).sum())
    return hits / (TOP * len(queries))


def _lowest_scores(table: Any, kinds: Mapping[str, Vectors]) -> dict[str, Vectors]:
    """The exact score of each query's last result, from one pass over the table."""
    best = {kind: np.full((len(queries), TOP), -1, np.float32) for kind, queries in kinds.items()}
    for batch in table.search().select(["vector"]).limit(None).to_batches(16384):
        vectors = batch["vector"].flatten().to_numpy().reshape(len(batch), -1)
        for kind, queries in kinds.items():
            scores = np.hstack([best[kind], queries @ vectors.T])
            best[kind] = np.partition(scores, -TOP, axis=1)[:, -TOP:]
    return {kind: scores.min(axis=1) for kind, scores in best.items()}
