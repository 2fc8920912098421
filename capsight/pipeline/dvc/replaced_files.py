"""Has DVC hash a file again whose bytes were replaced under the same size and time, as by `cp -p`.

DVC remembers a hash by inode, size and modification time. Only the change time shows such a write.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from capsight.config.schema import Config
from capsight.config.sections.data import is_url
from capsight.data.digests import content_digest
from capsight.data.io.locations import Location
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import write_atomically

_CLOCK_ERROR_NS = 2 * 10**9


def data_places(config: Config) -> list[str]:
    """The datasets on disk that stages depend on. What a stage makes follows from the settings."""
    places = [config.data.path, config.data.images, *(t.data for t in config.evaluate.values())]
    made = (WorkspacePaths.prepared, *[WorkspacePaths.scenes] * bool(config.generate))
    return [
        place
        for place in dict.fromkeys(places)
        if place and not is_url(place) and not any(map(Path(place).is_relative_to, made))
    ]


def forget_replaced_files(paths: WorkspacePaths, config: Config) -> None:
    for place in data_places(config):
        top = os.path.normpath(paths.home / place)
        marker = paths.shared_cache / "looked_at" / f"{content_digest(os.fsencode(top)):016x}"
        now = time.time_ns()
        # Without a marker, DVC's record of these files may be of any age.
        since = marker.stat().st_mtime_ns - _CLOCK_ERROR_NS if marker.exists() else 0
        if suspects := list(_changed_with_an_older_time(Location(top), since)):
            from dvc.repo import Repo  # Only here, since it is slow to import.

            with Repo(str(paths.home)) as repo, repo.state.hashes.transact():
                for path in suspects:
                    repo.state.hashes.delete(path)
        write_atomically(marker, b"")
        os.utime(marker, ns=(now, now))


def _changed_with_an_older_time(top: Location, since: int) -> Iterator[str]:
    for prefix, names in top.walk() if top.is_dir() else [("", [""])]:
        for path in (os.path.normpath(f"{top}/{prefix}{name}") for name in names):
            with suppress(OSError):
                status = os.stat(path)
                if status.st_ctime_ns > max(since, status.st_mtime_ns):
                    yield path
