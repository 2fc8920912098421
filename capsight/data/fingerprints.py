"""Tells whether a dataset has changed, without reading it."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

from capsight.config.sections.data import SourceConfig
from capsight.data.io.file_errors import RefusedFileError
from capsight.data.io.locations import Location

_REQUESTS_AT_ONCE = 16


def data_fingerprint(path: str, config: SourceConfig, base: str | os.PathLike[str] = "") -> str:
    """A digest of the files' names, sizes and versions."""
    place = Location.of(path, base)
    place = place.within(config.files) if config.files else place
    places = place.expand() if config.files or place.is_pattern else [place]
    # Credentials that have expired say nothing about the data.
    is_absent = (first := places[0]).fs and not (first.is_dir() or first.is_file())
    if is_absent and isinstance(error := first.absent(""), RefusedFileError):
        raise error
    places += [Location.of(config.images, base)] if config.images else []
    digest = hashlib.sha256()
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for place in places:
            for prefix, names in place.walk() if place.is_dir() else [("", [""])]:
                files = [place / (prefix + name) if name else place for name in names]
                stamps = pool.map(Location.stamp, files) if place.fs else map(Location.stamp, files)
                for file, stamp in zip(files, stamps, strict=True):
                    digest.update(ascii((str(file), stamp)).encode())
    return digest.hexdigest()
