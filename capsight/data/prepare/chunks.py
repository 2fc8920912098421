"""Cuts a source into chunks, and packs each into shards unless an earlier run has."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from capsight.data.digests import content_digest
from capsight.data.io.locations import Location
from capsight.data.io.split_names import SPLITS, Split
from capsight.data.pixel_range import Spread
from capsight.data.prepare.rows import FACTS_SCHEMA, ROW_SCHEMA, Rules, check
from capsight.data.samples import Problem, Record, Sample
from capsight.data.shards import write_shard
from capsight.errors import CapsightError, TransientError
from capsight.utils.files import facts_digest, read_json, write_json

IMAGES_SHOWN = 20
"""The number shown of each split. Only these are kept when a dataset is inspected."""
FACTS = "facts"
"""The folder of the shards of facts, which match those of images row for row."""
IMAGES_PER_SHARD = 1024
BYTES_PER_SHARD = 64 * 2**20
_REQUESTS_AT_ONCE = 16
# Part of each chunk's fingerprint: raise it when the same source would give other rows.
_PACKING_VERSION = 3


class Chunk(NamedTuple):
    name: str
    split: Split
    records: list[Record]


class PackedChunk(NamedTuple):
    split: Split
    shards: list[dict[str, Any]]
    captions: int
    problems: list[Problem]
    flat: int
    """The number that are flat, out of the ordinary images."""
    spreads: list[Spread]
    """The spreads of the deep images."""
    was_done: bool = False


def chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    waiting: dict[Split, list[Record]] = {split: [] for split in SPLITS}
    sizes, numbers = dict.fromkeys(SPLITS, 0), dict.fromkeys(SPLITS, 0)

    def cut(split: Split) -> Chunk:
        chunk = Chunk(f"{split}-{numbers[split]:05}", split, waiting[split])
        waiting[split], sizes[split], numbers[split] = [], 0, numbers[split] + 1
        return chunk

    for record in records:
        split = record.split if isinstance(record, Sample) else "train"
        waiting[split].append(record)
        if isinstance(record, Sample) and isinstance(record.image, bytes):
            sizes[split] += len(record.image)
        if len(waiting[split]) >= IMAGES_PER_SHARD or sizes[split] >= BYTES_PER_SHARD:
            yield cut(split)
    yield from (cut(split) for split in SPLITS if waiting[split])


def pack(chunk: Chunk, folder: Path, rules: Rules, threads: int) -> PackedChunk:
    """A receipt, written last, lets a later run take the shards as they are."""
    is_remote = any(isinstance(r, Sample) and getattr(r.image, "fs", None) for r in chunk.records)
    threads = _REQUESTS_AT_ONCE if is_remote else threads
    with ThreadPoolExecutor(threads) as pool:
        each: Callable[..., Iterator[Any]] = pool.map if threads > 1 else map
        described = [_PACKING_VERSION, rules, *each(_described, chunk.records)]
        fingerprint = facts_digest(described, 64)
        receipt = folder / f"{chunk.name}.json"
        if done := _earlier_work(receipt, fingerprint, chunk.split):
            return done
        receipt.unlink(missing_ok=True)
        # A few at a time, so that large photographs are never all in memory.
        checked = (
            result
            for start in range(0, len(chunk.records), 2 * threads)
            for result in each(
                partial(check, rules=rules), chunk.records[start : start + 2 * threads]
            )
        )
        packed = _write(chunk, checked, folder, rules.keep_images)
    # A server that failed once may answer the next time.
    if not (is_remote and packed.problems):
        sizes = _sizes(folder, packed.shards)
        facts = {
            key: getattr(packed, key)
            for key in ("shards", "captions", "problems", "flat", "spreads")
        }
        write_json(receipt, {"fingerprint": fingerprint, "sizes": sizes, **facts})
    return packed


def _write(
    chunk: Chunk,
    checked: Iterable[tuple[dict[str, Any] | None, list[Problem]]],
    folder: Path,
    keep_images: bool,
) -> PackedChunk:
    shards: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []
    problems, spreads, size, captions, flat = [], [], 0, 0, 0
    most_kept = IMAGES_SHOWN if chunk.name.endswith("-00000") else 0

    def flush() -> None:
        part = f"-{len(shards)}" if shards else ""
        name = f"{chunk.name}{part}.arrow"
        write_shard(folder / FACTS / name, rows, FACTS_SCHEMA)
        shards.append(write_shard(folder / name, rows, ROW_SCHEMA))
        rows.clear()

    for row, faults in checked:
        problems += faults
        if row:
            if size >= BYTES_PER_SHARD:
                flush()
                size = 0
            if not keep_images and len(rows) + sum(shard["rows"] for shard in shards) >= most_kept:
                row["image"] = b""
            rows.append(row)
            flat += row["is_blank"] and "spread" not in row
            spreads += [row["spread"]] if "spread" in row else []
            size, captions = size + len(row["image"]), captions + len(row["captions"])
    if rows:
        flush()
    return PackedChunk(chunk.split, shards, captions, problems, flat, spreads)


def _described(record: Record) -> tuple[Any, ...]:
    if isinstance(record, Problem):
        return tuple(record)
    key, image, *rest = record
    if isinstance(image, Location):
        try:
            return key, str(image), image.stamp(strict=True), *rest
        except TransientError:
            return (time.time_ns(),)  # Unlike any receipt. Reading it decides what follows.
    return key, content_digest(image), *rest


def _sizes(folder: Path, shards: list[dict[str, Any]]) -> list[int]:
    return [(top / s["file"]).stat().st_size for s in shards for top in (folder, folder / FACTS)]


def _earlier_work(receipt: Path, fingerprint: str, split: Split) -> PackedChunk | None:
    with contextlib.suppress(CapsightError, OSError):
        done = read_json(receipt)
        sizes = _sizes(receipt.parent, done["shards"])
        if (done["fingerprint"], done["sizes"]) == (fingerprint, sizes):
            problems = [Problem(*problem) for problem in done["problems"]]
            spreads = [Spread(*spread) for spread in done["spreads"]]
            found = (done["shards"], done["captions"], problems, done["flat"], spreads)
            return PackedChunk(split, *found, was_done=True)
    return None
