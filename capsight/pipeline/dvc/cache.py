"""What DVC's cache holds, by hash."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dvc.repo import Repo

from capsight.pipeline.dvc.errors import explained_dvc_error
from capsight.pipeline.paths import WorkspacePaths


class Cache:
    def __init__(self, repo: Repo) -> None:
        self._repo, self.folder = repo, Path(repo.cache.local_cache_dir)

    def path(self, md5: str) -> Path:
        return Path(self._repo.cache.local.oid_to_path(md5))

    def members(self, md5: str) -> dict[str, str]:
        """A folder's files by name, if the cache has its listing."""
        if not (re.fullmatch(r"[0-9a-f]{32}\.dir", md5) and self.path(md5).exists()):
            return {}
        return {load["relpath"]: load["md5"] for load in json.loads(self.path(md5).read_bytes())}

    def with_members(self, hashes: Iterable[str]) -> set[str]:
        return {member for md5 in hashes for member in (md5, *self.members(md5).values())}

    def committed(self) -> set[str]:
        """What the workspace, any commit or any experiment names."""
        found: set[str] = set()
        for _ in self._repo.brancher(all_commits=True, all_experiments=True):
            found |= {out.hash_info.value for out in self._repo.index.outs if out.hash_info}
        return found


@contextmanager
def opened_cache(paths: WorkspacePaths) -> Iterator[Cache]:
    with explained_dvc_error(), Repo(str(paths.root)) as repo:
        yield Cache(repo)


def default_remote(paths: WorkspacePaths) -> tuple[str, Any, str]:
    """The remote's name, its fsspec file system with DVC's credentials, and its path in that."""
    with explained_dvc_error(), Repo(str(paths.root)) as repo:
        remote = repo.cloud.get_remote()
        return remote.name, remote.fs.fs, remote.path
