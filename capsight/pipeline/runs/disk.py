"""The room that runs take, and what of it can be freed."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.terminal import Report

Stages = Mapping[str, Any]
"""Stages by name, as in dvc.lock."""


def disk_bytes(*folders: Path, unshared: bool = False) -> int:
    """Links to the workspace are not followed. `unshared`: without what DVC's cache has too."""
    sizes = {}
    for place, _, names in (entry for folder in folders for entry in os.walk(folder)):
        for name in names:
            with suppress(FileNotFoundError):  # It may be running.
                status = os.lstat(os.path.join(place, name))
                if not (unshared and status.st_nlink > 1):
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def remove_cached(
    paths: WorkspacePaths,
    removed: Stages,
    others: Iterable[Stages],
    needed: set[str],
    report: Report,
) -> int:
    """Frees a run's outputs in DVC's cache, but for those that a commit, `others` or `needed` name.

    Gives the bytes freed.
    """
    from capsight.pipeline.dvc.cache import opened_cache

    with opened_cache(paths) as cache:
        if not cache.folder.is_relative_to(paths.root):
            report(
                f"DVC's cache in {cache.folder} may serve other projects, so it is left as it is."
            )
            return 0
        kept = needed.union(*map(_hashes, others)) | cache.committed()
        files = [
            cache.path(md5)
            for md5 in cache.with_members(_hashes(removed)) - cache.with_members(kept)
        ]
    size = sum(path.stat().st_size for path in files if path.exists())
    for path in files:
        path.unlink(missing_ok=True)
    return size


def _hashes(stages: Stages) -> set[str]:
    return {
        out["md5"] for stage in stages.values() for out in stage.get("outs", ()) if "md5" in out
    }
