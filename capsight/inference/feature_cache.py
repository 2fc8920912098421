"""Features on disk, a row for each image or text, read through memory maps.

A table is a folder of chunks that are never changed, so a stopped pass keeps what it has done, and
ranks and runs can fill one table together.
"""

import hashlib
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save
from torch import Tensor, nn

from capsight.errors import CapsightError
from capsight.models.weights import read_safetensors, weights_digest
from capsight.utils.files import file_checksum, write_atomically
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


class FeatureTable:
    def __init__(self, folder: Path | None, is_verified: bool = False) -> None:
        self.folder = folder
        self._chunks: list[tuple[Path | None, NDArray[np.float32]]] = []
        self._places: dict[int, tuple[int, int]] = {}
        for path in sorted(folder.glob("*.safetensors")) if folder else ():
            try:
                self._map(path if is_verified else _verified(path))
            except (CapsightError, KeyError, FileNotFoundError):
                path.unlink(missing_ok=True)  # Its rows are computed again.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A spawned worker maps the files itself, rather than receiving copies."""
        is_on_disk = all(path for path, _ in self._chunks)
        return (
            (FeatureTable, (self.folder, True)) if is_on_disk else super().__reduce_ex__(protocol)
        )

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def rows(self, keys: Sequence[int]) -> Tensor:
        places = map(self._places.__getitem__, keys)
        return torch.from_numpy(np.stack([self._chunks[chunk][1][row] for chunk, row in places]))

    def files_with(self, keys: Sequence[int]) -> set[Path]:
        chunks = {self._places[key][0] for key in keys if key in self}
        return {path for chunk in chunks if (path := self._chunks[chunk][0])}

    def add(self, keys: list[int], values: Tensor, to_disk: bool) -> None:
        if not (to_disk and self.folder):
            self._index(None, keys, values)
            return
        content = save({"keys": torch.tensor(keys), "values": values.contiguous()})
        path = self.folder / f"{_digest(keys)}.{zlib.crc32(content):08x}.safetensors"
        write_atomically(path, content)
        self._map(path)

    def _map(self, path: Path) -> None:
        chunk = read_safetensors(path)
        self._index(path, chunk["keys"].tolist(), chunk["values"])

    def _index(self, path: Path | None, keys: list[int], values: Tensor) -> None:
        self._places |= {key: (len(self._chunks), row) for row, key in enumerate(keys)}
        self._chunks.append((path, values.numpy()))


class FeatureCache:
    """Tables of features on disk, or in memory if there is no folder or no room."""

    def __init__(
        self, folder: Path | None, gigabytes: float, report: Report, in_turns: bool = True
    ) -> None:
        """`in_turns`: runs wait for features that another is computing. Ranks must not."""
        self._folder, self._limit = folder if gigabytes else None, gigabytes * 1e9
        self.report, self._in_turns = report, in_turns
        self._frozen = WeakKeyDictionary[nn.Module, str]()

    def has_room_for(self, size: int) -> bool:
        return bool(self._folder) and size <= self._limit

    def weights_digest(self, tower: nn.Module) -> str:
        if not self._folder or tower in self._frozen:
            return self._frozen.get(tower, "")
        digest = weights_digest(tower)
        if not any(parameter.requires_grad for parameter in tower.parameters()):
            self._frozen[tower] = digest
        return digest

    def filled(
        self, identities: Sequence[Any], keys: Sequence[int], compute: Compute, what: str
    ) -> list[FeatureTable]:
        """A table for each identity, with a row for every key that `compute` can make one for."""
        lock = self._in_turns and self._folder and self._folder / f"{_digest(identities[0])}.lock"
        with (
            waiting_for(lock, self.report, f"another run's features of {what}")
            if lock
            else nullcontext()
        ):
            return self._filled(identities, keys, compute, what)

    def _filled(
        self, identities: Sequence[Any], keys: Sequence[int], compute: Compute, what: str
    ) -> list[FeatureTable]:
        folder = self._folder
        tables = [
            FeatureTable(folder and folder / _digest((FORMAT_VERSION, identity)))
            for identity in identities
        ]
        firsts = {key: place for place, key in reversed(list(enumerate(keys)))}
        missing = sorted(
            at for key, at in firsts.items() if any(key not in table for table in tables)
        )
        needed = {path for table in tables for path in table.files_with(keys)}
        for path in needed:
            with suppress(OSError):
                path.touch()
        for places, columns in (
            self._in_chunks(compute(missing), len(missing), what) if missing else ()
        ):
            if not all(values.isfinite().all() for values in columns):
                raise CapsightError("This model's features are not finite. Its training diverged.")
            size = sum(column.nbytes + 8 * len(column) + _CHUNK_HEADER_BYTES for column in columns)
            has_room, added = self._made_room(size, needed), [keys[place] for place in places]
            for table, values in zip(tables, columns, strict=True):
                table.add(added, values, has_room)
                needed |= table.files_with(added)
        return tables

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


def _verified(path: Path) -> Path:
    name, _, stored = path.stem.partition(".")
    if (checksum := f"{file_checksum(path):08x}") != (stored or checksum):
        raise CapsightError(f"{path} is damaged.")
    return path if stored else path.rename(path.with_stem(f"{name}.{checksum}"))


def _digest(facts: Any) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
