"""Writes the packed images as the shards of the splits that they were put in."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capsight.data.audit.neighbours import first_places
from capsight.data.io.split_names import SPLITS
from capsight.data.prepare.chunks import BYTES_PER_SHARD, IMAGES_PER_SHARD
from capsight.data.prepare.division import Division
from capsight.data.prepare.rows import ROW_SCHEMA
from capsight.data.shards import GROUPS, QUERIES, write_shard
from capsight.data.short_queries import column_queries
from capsight.utils.files import file_digest, link_file, write_json


def write_splits(
    division: Division, folder: Path, captions: Mapping[int, list[str]]
) -> dict[str, list[dict[str, Any]]]:
    """Writes the shards and the held-out splits' groups. Returns the manifest's `splits`.

    `captions` replace those of some rows.
    """
    splits, groups = {}, {}
    for name in division.sizes:
        is_member = division.splits == SPLITS.index(name)
        splits[name] = list(_shards(division, is_member, name, folder, captions))
        firsts = first_places(division.groups[is_member]).tolist()
        if name != "train" and len(set(firsts)) < len(firsts):
            groups[name] = firsts
    if groups:
        write_json(folder / GROUPS, {"format_version": 1, "splits": groups}, indent=None)
    return splits


def write_queries(
    division: Division, folder: Path, wanted: Literal["auto"] | Sequence[str]
) -> dict[str, Any]:
    """Writes the values of the descriptive columns. Returns their entries in the manifest."""
    cells = chain.from_iterable(division.packed.facts.column_by_shard("columns"))
    columns, values = column_queries(cells, wanted)
    if not columns:
        return {}
    splits = {
        name: [values[row] for row in np.flatnonzero(division.splits == SPLITS.index(name))]
        for name in division.sizes
    }
    write_json(folder / QUERIES, {"format_version": 1, "splits": splits}, indent=None)
    return {"query_columns": columns, "queries_sha256": file_digest(folder / QUERIES)}


def _shards(
    division: Division,
    is_member: NDArray[np.bool_],
    name: str,
    folder: Path,
    captions: Mapping[int, list[str]],
) -> Iterator[dict[str, Any]]:
    packed, is_changed = division.packed, is_member[list(captions)].any()
    for given, shards in packed.manifest["splits"].items():
        if not is_changed and np.array_equal(is_member, packed.given == SPLITS.index(given)):
            for shard in shards:
                file = name + shard["file"].removeprefix(given)
                link_file(packed.folder / shard["file"], folder / file)
                yield shard | {"file": file}
            return
    for number, rows in enumerate(_in_shards(packed.images.batches(), is_member, captions)):
        yield write_shard(folder / f"{name}-{number:05}.arrow", rows, ROW_SCHEMA)


def _in_shards(
    batches: Iterator[pa.RecordBatch],
    is_member: NDArray[np.bool_],
    captions: Mapping[int, list[str]],
) -> Iterator[list[dict[str, Any]]]:
    rows, size, start = list[dict[str, Any]](), 0, 0
    for batch in batches:
        places = np.flatnonzero(is_member[start : start + len(batch)])
        for place, row in zip(places.tolist(), batch.take(places).to_pylist(), strict=True):
            row["captions"] = captions.get(start + place, row["captions"])
            if len(rows) >= IMAGES_PER_SHARD or size >= BYTES_PER_SHARD:
                yield rows
                rows, size = [], 0
            rows.append(row)
            size += len(row["image"])
        start += len(batch)
    if rows:
        yield rows
