"""Cuts a source into chunks, and packs each into shards unless an earlier run has."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from capsight.data.digests import content_digest
from capsight.data.io.locations import Location
from capsight.data.prepare.rows import ROW_SCHEMA, Rules, check
from capsight.data.samples import SPLITS, Problem, Record, Sample, Split
from capsight.data.shards import write_shard
from capsight.errors import CapsightError
from capsight.utils.files import read_json, write_json

IMAGES_PER_SHARD = 1024
BYTES_PER_SHARD = 64 * 2**20
_REQUESTS_AT_ONCE = 16
# Part of each chunk's fingerprint: raise it when the same source would give other rows.
_PACKING_VERSION = 1


class Chunk(NamedTuple):
    name: str
    split: Split
    records: list[Record]


class Packed(NamedTuple):
    split: Split
    shards: list[dict[str, Any]]
    captions: int
    problems: list[Problem]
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


def pack(chunk: Chunk, folder: Path, rules: Rules, threads: int) -> Packed:
    """A receipt, written last, lets a later run take the shards as they are."""
    is_remote = any(isinstance(r, Sample) and getattr(r.image, "fs", None) for r in chunk.records)
    threads = _REQUESTS_AT_ONCE if is_remote else threads
    with ThreadPoolExecutor(threads) as pool:
        each: Callable[..., Iterator[Any]] = pool.map if threads > 1 else map
        described = [_PACKING_VERSION, rules, *each(_described, chunk.records)]
        fingerprint = hashlib.sha256(ascii(described).encode()).hexdigest()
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
        packed = _write(chunk, checked, folder)
    # A server that failed once may answer the next time.
    if not (is_remote and packed.problems):
        sizes = [(folder / shard["file"]).stat().st_size for shard in packed.shards]
        facts = {"shards": packed.shards, "captions": packed.captions, "problems": packed.problems}
        write_json(receipt, {"fingerprint": fingerprint, "sizes": sizes, **facts})
    return packed


def _write(
    chunk: Chunk, checked: Iterable[tuple[dict[str, Any] | None, list[Problem]]], folder: Path
) -> Packed:
    shards: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []
    problems, size, captions = [], 0, 0

    def flush() -> None:
        part = f"-{len(shards)}" if shards else ""
        shards.append(write_shard(folder / f"{chunk.name}{part}.arrow", rows, ROW_SCHEMA))
        rows.clear()

    for row, faults in checked:
        problems += faults
        if row:
            if size >= BYTES_PER_SHARD:
                flush()
                size = 0
            rows.append(row)
            size, captions = size + len(row["image"]), captions + len(row["captions"])
    if rows:
        flush()
    return Packed(chunk.split, shards, captions, problems)


def _described(record: Record) -> tuple[Any, ...]:
    if isinstance(record, Problem):
        return tuple(record)
    key, image, *rest = record
    if isinstance(image, Location):
        return key, str(image), image.stamp(), *rest
    return key, content_digest(image), *rest


def _earlier_work(receipt: Path, fingerprint: str, split: Split) -> Packed | None:
    with contextlib.suppress(CapsightError, OSError):
        done = read_json(receipt)
        sizes = [(receipt.parent / shard["file"]).stat().st_size for shard in done["shards"]]
        if (done["fingerprint"], done["sizes"]) == (fingerprint, sizes):
            problems = [Problem(*problem) for problem in done["problems"]]
            return Packed(split, done["shards"], done["captions"], problems, was_done=True)
    return None
