"""DVC in a run's folder: on the workspace's cache, and on its record of the data's hashes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dvc.config import Config as DvcConfig
from dvc.repo import Repo

from capsight.pipeline.paths import WorkspacePaths


def open_repository(paths: WorkspacePaths, home: Repo, links: Mapping[Path, Path]) -> Repo:
    folder, cache = paths.root / ".dvc", home.cache.local_cache_dir
    folder.mkdir(exist_ok=True)
    (folder / "config").write_bytes(b"")
    with DvcConfig(str(folder)).edit() as config:
        config["core"] = {
            "no_scm": True,
            "analytics": False,
            "check_update": False,
            "site_cache_dir": str(folder / "tmp/site"),
        }
        # Links, so that a run's outputs take no room beside the cache.
        config["cache"] = {"dir": cache, "type": "hardlink,symlink,copy"}
    shared = {key: home.config["cache"][key] for key in home.config["cache"].keys() & {"shared"}}
    repo = Repo(str(paths.root), config={"remote": home.config["remote"], "cache": shared})
    repo.state.hashes = _Hashes(repo.state.hashes, home.state.hashes, links, paths.root)
    return repo


class _Hashes:
    """DVC remembers hashes by path, so each new folder would have all the data read again."""

    def __init__(self, private: Any, shared: Any, links: Mapping[Path, Path], root: Path) -> None:
        self._private = private
        self._shared = shared
        self._links = links
        self._root = f"{root}{os.sep}"

    def _place(self, path: str) -> tuple[Any, str]:
        for link, target in self._links.items():
            if path.startswith(prefix := str(link)) and path[len(prefix) :][:1] in ("", os.sep):
                return self._shared, f"{target}{path[len(prefix) :]}"
        return self._private if path.startswith(self._root) else self._shared, path

    def _grouped(self, paths: Iterable[str]) -> Iterator[tuple[Any, dict[str, str]]]:
        places = {path: self._place(path) for path in paths}
        for table in (self._private, self._shared):
            yield table, {key: path for path, (holder, key) in places.items() if holder is table}

    def get(self, path: str) -> Any:
        table, key = self._place(path)
        return table.get(key)

    def __setitem__(self, path: str, value: str) -> None:
        table, key = self._place(path)
        table[key] = value

    def get_many(self, paths: Iterable[str]) -> Iterator[tuple[str, Any]]:
        for table, keys in self._grouped(paths):
            yield from ((keys[key], value) for key, value in table.get_many(keys))

    def set_many(self, items: Iterable[tuple[str, str]]) -> None:
        values = dict(items)
        for table, keys in self._grouped(values):
            table.set_many([(key, values[path]) for key, path in keys.items()])

    def close(self) -> None:
        self._private.close()
