"""Shards that are fetched as they are needed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from capsight.data.shards import Shards
from capsight.data.streaming.cache import RemoteFile, ShardCache
from capsight.errors import CapsightError


class Catalog(NamedTuple):
    """Where the files of a workspace's outputs are in a store."""

    digests: Mapping[str, Mapping[str, str]]
    """DVC's MD5 of each, by its folder's name and its own."""
    by_content: bool
    """Whether files are stored by hash, as in a DVC remote, and not by name."""

    def file(self, folder: str, name: str) -> RemoteFile:
        md5 = self.digests[folder][name]
        return RemoteFile(
            f"files/md5/{md5[:2]}/{md5[2:]}" if self.by_content else f"{folder}/{name}", md5
        )


class StreamedShards(Shards):
    """Shards that are fetched on demand. Only the manifest need be in `folder`."""

    def __init__(self, folder: Path, split: str, catalog: Catalog, cache: ShardCache) -> None:
        super().__init__(folder, split)
        self._catalog, self._cache = catalog, cache

    def expect(self, now: Sequence[int], soon: Sequence[int]) -> None:
        super().expect(now, soon)
        wanted = (list(map(self._remote, shards)) for shards in (now, soon))
        self._cache.expect(self._folder.name, *wanted)

    def _remote(self, index: int) -> RemoteFile:
        return self._catalog.file(self._folder.name, self._files[index])

    def _path(self, index: int) -> Path:
        return self._cache.path(self._remote(index))

    def _read(self, index: int, open_file: Callable[[str], Any]) -> pa.RecordBatch:
        path = self._path(index)
        with suppress(CapsightError):
            return super()._read(index, open_file)
        # Another rank has just evicted it, or a power cut has damaged it.
        path.unlink(missing_ok=True)
        return super()._read(index, open_file)
