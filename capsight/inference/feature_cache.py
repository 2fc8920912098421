"""Features on disk, a row for each image or text, read through memory maps.

A table is a folder of chunks that are never changed, so a stopped pass keeps what it has done, and
ranks, runs and workspaces can fill one table together.
"""

import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save
from torch import Tensor, nn

from capsight.errors import CapsightError
from capsight.inference.frozen.runner import TowerRunner
from capsight.models.deferred import DeferredTower
from capsight.models.weights import read_safetensors, weights_digest
from capsight.utils.files import facts_digest, file_checksum, write_atomically
from capsight.utils.locks import waiting_for
from capsight.utils.terminal import Report, as_clock

FORMAT_VERSION = 1
"""The version is in each table's name, so another version's tables are only ever evicted.

A chunk's name ends in the checksum of its bytes. One without it, as earlier releases wrote them,
gets it when it is first opened.
"""
_SECONDS_FOR_A_CHUNK, _SECONDS_BETWEEN_REPORTS = 10, 30
_LARGEST_CHUNK, _CHUNK_HEADER_BYTES = 2**28, 256

Compute = Callable[[list[int]], Iterator[tuple[Sequence[int], Sequence[Tensor]]]]
"""A function from missing keys' places to batches: their places, and their rows for each table."""


@dataclass
class _Chunk:
    path: Path | None
    keys: NDArray[np.int64]
    values: NDArray[np.float32]
    is_verified: bool


class FeatureTable:
    """Rows by key. A chunk's checksum is tested when one of its rows is first asked for."""

    def __init__(self, paths: Iterable[Path] = (), is_verified: bool = False) -> None:
        self._chunks: list[_Chunk] = []
        self._lock = threading.RLock()
        for path in paths:
            try:
                self._chunks.append(_mapped(path, is_verified))
            except (CapsightError, KeyError):
                _discard(path)
        self._sort()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A spawned worker maps the files itself, rather than receiving copies."""
        used = [chunk for chunk in self._chunks if chunk.is_verified]
        in_memory = [(c.keys, c.values) for c in used if not c.path]
        return FeatureTable, ([chunk.path for chunk in used if chunk.path], True), in_memory

    def __setstate__(self, in_memory: list[tuple[Any, Any]]) -> None:
        self._chunks += [_Chunk(None, keys, values, True) for keys, values in in_memory]
        self._sort()

    def __contains__(self, key: int) -> bool:
        return self._find(key) is not None

    def rows(self, keys: Sequence[int]) -> Tensor:
        places = filter(None, map(self._find, keys))
        if len(rows := [chunk.values[row] for chunk, row in places]) < len(keys):
            raise CapsightError("Cached features were deleted during their use. Run this again.")
        return torch.from_numpy(np.stack(rows))

    def files_with(self, keys: Iterable[int]) -> set[Path]:
        return {chunk.path for chunk, _ in filter(None, map(self._find, keys)) if chunk.path}

    def add(self, keys: list[int], values: Tensor, path: Path | None) -> None:
        """`path` is the file that holds these rows, if there was room for one."""
        chunk = _mapped(path, True) if path else _Chunk(None, np.array(keys), values.numpy(), True)
        self._chunks.append(chunk)
        self._sort()

    def _sort(self) -> None:
        """Indexes the rows in arrays, which take 16 bytes for each."""
        keys = np.concatenate([np.empty(0, np.int64), *(chunk.keys for chunk in self._chunks)])
        self._starts = np.cumsum([0, *(len(chunk.keys) for chunk in self._chunks)])
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def _find(self, key: int) -> tuple[_Chunk, int] | None:
        with self._lock:
            at = self._keys.searchsorted(key)
            if at == len(self._keys) or self._keys[at] != key:
                return None
            number = int(self._starts.searchsorted(self._order[at], "right")) - 1
            if (chunk := self._chunks[number]).is_verified or _verify(chunk):
                return chunk, int(self._order[at] - self._starts[number])
            del self._chunks[number]
            self._sort()
            return self._find(key)


class FeatureCache:
    """Tables of features on disk, or in memory if there is no folder or no room."""

    def __init__(
        self, folders: Sequence[Path], gigabytes: float, report: Report, in_turns: bool = True
    ) -> None:
        """All the folders are read, and the first is written.

        `in_turns`: runs wait for features that another is computing. Ranks must not.
        """
        self._folders, self._limit = folders if gigabytes else (), gigabytes * 1e9
        self._folder = next(iter(self._folders), None)
        self.report, self._in_turns = report, in_turns
        self._frozen = WeakKeyDictionary[nn.Module, str]()
        self.runners: dict[object, TowerRunner] = {}
        """The runner of each frozen tower, which keeps that tower converted."""

    @property
    def is_on_disk(self) -> bool:
        return bool(self._folder)

    def has_room_for(self, size: int) -> bool:
        return self.is_on_disk and size <= self._limit

    def weights_digest(self, tower: nn.Module) -> str:
        if isinstance(tower, DeferredTower):
            return tower.facts.weights_digest
        if tower in self._frozen:
            return self._frozen[tower]
        digest = weights_digest(tower)
        if not any(parameter.requires_grad for parameter in tower.parameters()):
            self._frozen[tower] = digest
        return digest

    def table(self, identity: Any) -> FeatureTable:
        chunks = ((folder / _name(identity)).glob("*.safetensors") for folder in self._folders)
        return FeatureTable(path for paths in chunks for path in sorted(paths))

    def filled(
        self, identities: Sequence[Any], keys: Sequence[int], compute: Compute, what: str
    ) -> list[FeatureTable]:
        """A table for each identity, with a row for every key that `compute` can make one for."""
        lock = (
            self._in_turns and self._folder and self._folder / f"{facts_digest(identities[0])}.lock"
        )
        with (
            waiting_for(lock, self.report, f"another run's features of {what}")
            if lock
            else nullcontext()
        ):
            return self._filled(identities, keys, compute, what)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Any, list[int], Tensor], None]]:
        """Yields a function that stores rows under an identity, and keeps none in memory."""
        waiting: dict[Any, list[tuple[list[int], Tensor]]] = {}
        written = time.monotonic()

        def write() -> None:
            while waiting:
                identity, batches = waiting.popitem()
                values = torch.cat([values for _, values in batches])
                # Predictions do not depend on the cache, so one that is read-only stops nothing.
                with suppress(OSError):
                    if values.isfinite().all() and self._made_room(_size([values]), set()):
                        self._write(identity, [key for keys, _ in batches for key in keys], values)

        def append(identity: Any, keys: list[int], values: Tensor) -> None:
            nonlocal written
            waiting.setdefault(identity, []).append((keys, values.to("cpu", copy=True)))
            if time.monotonic() - written >= _SECONDS_FOR_A_CHUNK:
                write()
                written = time.monotonic()

        try:
            yield append
        finally:
            write()

    def _filled(
        self, identities: Sequence[Any], keys: Sequence[int], compute: Compute, what: str
    ) -> list[FeatureTable]:
        tables = list(map(self.table, identities))
        firsts = {key: place for place, key in reversed(list(enumerate(keys)))}
        missing = sorted(
            at for key, at in firsts.items() if any(key not in table for table in tables)
        )
        needed = {path for table in tables for path in table.files_with(keys)}
        for places, columns in (
            self._in_chunks(compute(missing), len(missing), what) if missing else ()
        ):
            if not all(values.isfinite().all() for values in columns):
                raise CapsightError("This model's features are not finite. Its training diverged.")
            has_room, added = self._made_room(_size(columns), needed), [keys[at] for at in places]
            for identity, table, values in zip(identities, tables, columns, strict=True):
                table.add(added, values, self._write(identity, added, values) if has_room else None)
                needed |= table.files_with(added)
        return tables

    def _write(self, identity: Any, keys: list[int], values: Tensor) -> Path:
        content = save({"keys": torch.tensor(keys), "values": values.contiguous()})
        name = f"{facts_digest(keys)}.{zlib.crc32(content):08x}.safetensors"
        write_atomically(path := self._folders[0] / _name(identity) / name, content)
        return path

    def _in_chunks(
        self, batches: Iterator[tuple[Sequence[int], Sequence[Tensor]]], total: int, what: str
    ) -> Iterator[tuple[list[int], list[Tensor]]]:
        places, rows, done = list[int](), list[Sequence[Tensor]](), 0
        started = written = reported = time.monotonic()
        for batch_places, columns in batches:
            places += batch_places
            rows.append([values.float().cpu() for values in columns])
            now, done = time.monotonic(), done + len(batch_places)
            size = len(rows) * sum(values.nbytes for values in rows[0])
            if now - written >= _SECONDS_FOR_A_CHUNK or size >= _LARGEST_CHUNK:
                yield places, [torch.cat(column) for column in zip(*rows, strict=True)]
                places, rows, written = [], [], now
            if now - reported >= _SECONDS_BETWEEN_REPORTS:
                left, reported = as_clock((now - started) * (total - done) / done), now
                self.report(f"features of {done:,} of {total:,} {what}  {left} left")
        if places:
            yield places, [torch.cat(column) for column in zip(*rows, strict=True)]

    def _made_room(self, size: int, needed: set[Path]) -> bool:
        """Makes room by deleting the chunks that were used longest ago."""
        if not self._folder:
            return False
        found = {}
        for path in self._folder.rglob("*.safetensors"):
            with suppress(FileNotFoundError):  # Another process may be evicting too.
                found[path] = path.stat()
        if size + sum(found[path].st_size for path in needed & found.keys()) > self._limit:
            return False
        size += sum(facts.st_size for facts in found.values())
        for path in sorted(found.keys() - needed, key=lambda path: found[path].st_mtime_ns):
            if size > self._limit:
                path.unlink(missing_ok=True)
                size -= found[path].st_size
        return True


def _mapped(path: Path, is_verified: bool) -> _Chunk:
    stored = read_safetensors(path)
    return _Chunk(path, stored["keys"].numpy(), stored["values"].numpy(), is_verified)


def _verify(chunk: _Chunk) -> bool:
    """Whether a chunk is sound. If so, it is marked as used, and if not, it is deleted."""
    if not (path := chunk.path):
        return True
    name, _, stored = path.stem.partition(".")
    try:
        checksum = f"{file_checksum(path):08x}"
    except FileNotFoundError:  # Another process has evicted it.
        return False
    if checksum != (stored or checksum):
        _discard(path)
        return False
    with suppress(OSError):
        os.utime(path)
        chunk.path = path.rename(path.with_stem(f"{name}.{checksum}"))
    chunk.is_verified = True
    return True


def _discard(path: Path) -> None:
    """Deletes a damaged chunk, whose rows are then computed again."""
    with suppress(OSError):
        path.unlink()


def _size(columns: Sequence[Tensor]) -> int:
    return sum(column.nbytes + 8 * len(column) + _CHUNK_HEADER_BYTES for column in columns)


def _name(identity: Any) -> str:
    return facts_digest((FORMAT_VERSION, identity))
