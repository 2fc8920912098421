"""A host's bounded cache of fetched shards, shared by all its ranks and loader workers."""

import hashlib
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from capsight.data.streaming.store import PARTIAL, Digest, Store
from capsight.errors import CapsightError, ResourceError
from capsight.utils.locks import LockHeldError, locked
from capsight.utils.terminal import as_size

_FETCHES_NOW, _FETCHES_AHEAD = 8, 2
_SECONDS_UNTIL_ABANDONED = 3600


class RemoteFile(NamedTuple):
    name: str
    """The file's name in the store."""
    md5: str

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.name} {self.md5}".encode()).hexdigest()[:32]


class ShardCache:
    """The least recently wanted file goes first. A worker that has it mapped can still read it."""

    def __init__(self, store: Store, folder: Path, most_bytes: int) -> None:
        self._store, self._most_bytes = store, most_bytes
        # Folders of its own, since it deletes what it finds there.
        self._folder, self._locks = folder / "capsight-shards", folder / "capsight-locks"
        self._wanted: dict[str, tuple[set[str], set[str]]] = {}
        self._pools: dict[int, tuple[ThreadPool, ThreadPool]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pools": {}}

    def path(self, file: RemoteFile) -> Path:
        """Waits for it to be fetched, by this process or another."""
        if not self._touch(file):
            self._fetch(file, is_ahead=False)
        return self._folder / file.key

    def expect(self, reader: str, now: Sequence[RemoteFile], soon: Sequence[RemoteFile]) -> None:
        """Returns once `now` are here, and fetches `soon` in the background."""
        keys = {file.key for file in now}
        self._wanted = self._wanted | {reader: (keys, keys | {file.key for file in soon})}
        missing_soon, missing = ([f for f in files if not self._touch(f)] for files in (soon, now))
        if os.getpid() not in self._pools:  # A fork inherits no threads.
            # Unlike an executor's, these threads do not hold up a process that is ending.
            self._pools[os.getpid()] = ThreadPool(_FETCHES_NOW), ThreadPool(_FETCHES_AHEAD)
        urgent, background = self._pools[os.getpid()]
        # First those that no other worker is fetching, or all would queue for the same few.
        urgent.map(self._fetch_unless_taken, missing, chunksize=1)
        urgent.map(self.path, missing, chunksize=1)
        for file in missing_soon:
            background.apply_async(self._fetch_ahead, (file,))

    def _kept(self, is_ahead: bool) -> set[str]:
        """A shard that is needed now may push out one that is only needed soon."""
        return {key for keys in self._wanted.values() for key in keys[is_ahead]}

    def _touch(self, file: RemoteFile) -> bool:
        try:
            os.utime(self._folder / file.key)
        except FileNotFoundError:
            return False
        return True

    def _fetch_unless_taken(self, file: RemoteFile) -> None:
        with suppress(LockHeldError):
            self._fetch(file, is_ahead=False, patience=0)

    def _fetch_ahead(self, file: RemoteFile) -> None:
        # A fault is told once the shard is needed, if it is still there then.
        with suppress(CapsightError):
            if file.key in self._kept(is_ahead=True):
                self._fetch(file, is_ahead=True, patience=0)

    def _fetch(self, file: RemoteFile, is_ahead: bool, patience: float = -1) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # By a prefix, so that there are never more than 4,096 lock files.
        with locked(self._locks / file.key[:3], patience):
            if self._touch(file):
                return
            reservation = self._folder / f"{file.key}{PARTIAL}"
            try:
                with locked(self._locks / "room"):
                    self._make_room(self._kept(is_ahead))
                    reservation.touch()
                self._store.fetch(file.name, self._folder / file.key, Digest("md5", file.md5))
            finally:
                reservation.unlink(missing_ok=True)

    def _make_room(self, kept: Collection[str]) -> None:
        """A file that is still to come is taken to be as large as the largest here."""
        whole, coming = [], set()
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                status = entry.stat()
                if not entry.name.endswith(PARTIAL):
                    whole.append((status.st_mtime_ns, status.st_size, entry.name))
                elif time.time() - status.st_mtime > _SECONDS_UNTIL_ABANDONED:
                    os.unlink(entry)
                else:
                    coming.add(entry.name.partition(".")[0])
        sizes = [size for _, size, _ in whole]
        excess = sum(sizes) + (len(coming) + 1) * max(sizes, default=0) - self._most_bytes
        for _, size, name in sorted(whole):
            if excess > 0 and name not in kept:
                (self._folder / name).unlink(missing_ok=True)
                excess -= size
        needed = sum(size for _, size, name in whole if name in kept) + max(sizes, default=0)
        if needed > self._most_bytes:
            raise ResourceError(
                f"The shards in use do not fit the cache's {as_size(self._most_bytes)}. "
                "Raise runtime.streaming.cache_gb to two windows for each of this host's lanes."
            )
