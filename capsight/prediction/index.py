"""A LanceDB table of a source's embeddings, which knows the model that made them."""

import hashlib
import math
import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capsight.errors import CapsightError, printable
from capsight.prediction.predictor import Row
from capsight.utils.files import read_versioned, write_json
from capsight.utils.terminal import Report

FORMAT_VERSION = 1
HEADER, LOCK = "index.json", "index.lock"
APPROXIMATE_FROM = 50_000
"""Below so many images, a scan is quick enough."""
_QUERIES_TRIED, _WANTED_RECALL, _TOP, _REFINED = 100, 0.98, 10, 3
# A search that has opened the table may still be reading its earlier files.
_KEPT = timedelta(minutes=10)
_REMEDY = "Delete the folder, and run `capsight index` again."


def is_index(folder: Path) -> bool:
    return (folder / HEADER).is_file() and any(folder.glob("*.lance"))


def _connect(folder: Path) -> Any:
    os.environ.setdefault("LANCEDB_LOG", "error")
    import lancedb

    return lancedb.connect(folder.absolute())


def _header(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / HEADER, FORMAT_VERSION, remedy=_REMEDY)


def check_source(folder: Path, source: str) -> None:
    """Following another source would delete all of this one's rows."""
    if (folder / HEADER).exists() and (own := _header(folder).get("source", source)) != source:
        raise CapsightError(f"{folder} is the index of {printable(own)}. Give another --out.")


def _id(image: str) -> int:
    """Rows are deleted by number, so that no name is ever part of a query."""
    return int.from_bytes(hashlib.sha256(image.encode()).digest()[:8]) >> 1


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


class IndexStore:
    """Each model fills a table of its own. Searches use the earlier one until `finish`."""

    def __init__(self, folder: Path, digest: str, width: int) -> None:
        self._folder, self._digest, self._name = folder, digest, f"images-{digest[:12]}"
        if not (folder / HEADER).exists():
            write_json(folder / HEADER, {"format_version": FORMAT_VERSION})
        columns = {"id": pa.int64(), "image": pa.string(), "stamp": pa.string()}
        self._schema = pa.schema(columns | {"vector": pa.list_(pa.float32(), width)})
        self._database, self._width = _connect(folder), width
        self._table = self._database.create_table(self._name, schema=self._schema, exist_ok=True)
        self._has_changed = False

    def known(self) -> Iterator[tuple[str, str | None, int]]:
        for batch in self._table.search().select(["image", "stamp", "id"]).limit(None).to_batches():
            yield from zip(*(own.to_pylist() for own in batch.columns), strict=True)

    def remove(self, rows: list[tuple[str, int]]) -> None:
        if rows:
            self._table.delete(f"id IN ({', '.join(str(int(number)) for _, number in rows)})")
            self._has_changed = True

    def add(self, rows: list[Row]) -> None:
        """An unreadable image is left out, and so is tried again by the next call."""
        if rows := [row for row in rows if "error" not in row]:
            images, stamps = ([row[key] for row in rows] for key in ("image", "stamp"))
            vectors = _unit(np.stack([row["embedding"] for row in rows]))
            listed = pa.FixedSizeListArray.from_arrays(vectors.ravel(), self._width)
            self._table.add(
                pa.table([list(map(_id, images)), images, stamps, listed], schema=self._schema)
            )
            self._has_changed = True

    def __len__(self) -> int:
        return self._table.count_rows()

    def finish(self, facts: dict[str, Any], report: Report) -> None:
        stored = _header(self._folder)
        tuning = stored.get("tuning") if stored.get("table") == self._name else None
        if self._has_changed:
            self._table.optimize(cleanup_older_than=_KEPT)
        if len(self) >= APPROXIMATE_FROM and not (tuning and len(self) < 2 * tuning["rows"]):
            report(f"Clustering {len(self):,} embeddings")
            tuning = self._clustered()
            report(f"On its own images it finds {tuning['recall']:.1%} of the exact ten nearest.")
        own = {"model_digest": self._digest, "table": self._name, "tuning": tuning}
        write_json(self._folder / HEADER, {"format_version": FORMAT_VERSION, **facts, **own})
        for other in self._folder.glob("images-*.lance"):
            if other.stem != self._name:
                self._database.drop_table(other.stem)

    def _clustered(self) -> dict[str, Any]:
        """An IVF index, and the fewest clusters to search that find nearly all neighbours."""
        from lancedb.index import IvfSq

        rows, table = len(self), self._table
        clusters = math.isqrt(rows)
        table.create_index(
            "vector",
            config=IvfSq("cosine", clusters, max_iterations=20, sample_rate=64),
            replace=True,
        )
        places = np.random.default_rng(0).choice(rows, _QUERIES_TRIED, replace=False).tolist()
        sample = table.take_offsets(places).select(["id", "vector"]).to_arrow()
        queries = np.stack(sample["vector"].to_numpy(zero_copy_only=False))
        # Without itself, which is always found.
        exact = [
            own - {itself}
            for own, itself in zip(self._exact(queries), sample["id"].to_pylist(), strict=True)
        ]
        probes = 4
        while True:
            found = (_search(table, query, _TOP + 1, probes)["id"].to_pylist() for query in queries)
            recall = float(
                np.mean(
                    [len(own & set(ids)) / len(own) for own, ids in zip(exact, found, strict=True)]
                )
            )
            if recall >= _WANTED_RECALL or probes >= clusters:
                return {"rows": rows, "probes": probes, "recall": recall}
            probes = math.ceil(1.5 * probes)

    def _exact(self, queries: NDArray[np.float32]) -> list[set[int]]:
        """For all of them in one pass."""
        scores, ids = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
        for batch in self._table.search().select(["id", "vector"]).limit(None).to_batches(16384):
            vectors = batch["vector"].flatten().to_numpy().reshape(-1, self._width)
            scores = np.hstack([scores, queries @ vectors.T])
            ids = np.hstack([ids, np.tile(batch["id"].to_numpy(), (len(queries), 1))])
            best = np.argpartition(-scores, min(_TOP, scores.shape[1] - 1), axis=1)[:, : _TOP + 1]
            scores, ids = np.take_along_axis(scores, best, 1), np.take_along_axis(ids, best, 1)
        return [set(own) for own in ids.tolist()]


def _search(table: Any, query: NDArray[np.float32], top: int, probes: int | None) -> pa.Table:
    search = (
        table.search(query).distance_type("cosine").select(["id", "image", "_distance"]).limit(top)
    )
    return (
        search.nprobes(probes).refine_factor(_REFINED) if probes else search.bypass_vector_index()
    ).to_arrow()


class Index:
    def __init__(self, folder: Path, digest: str) -> None:
        """`digest` is that of the model whose queries it is to answer."""
        header = _header(folder)
        if "table" not in header:
            raise CapsightError(
                f"The index {folder} is unfinished. Run `capsight index` again to resume."
            )
        if header["model_digest"] != digest:
            raise CapsightError(
                f"The index {folder} was made by {printable(header['model'])}, whose embeddings "
                "do not compare with this model's. Search with that one, or index with this."
            )
        try:
            self._table = _connect(folder).open_table(header["table"])
        except (ValueError, RuntimeError) as error:
            raise CapsightError(f"The index {folder} is damaged. {_REMEDY}") from error
        self.root: str = header["root"]
        self._probes = (header["tuning"] or {}).get("probes")

    def nearest(
        self, query: NDArray[np.float32], top: int, exact: bool = False
    ) -> list[tuple[str, float]]:
        """Names and cosines."""
        found = _search(self._table, _unit(query), top, None if exact else self._probes)
        return [(own["image"], 1 - own["_distance"]) for own in found.to_pylist()]
