"""Tells whether a dataset has changed, without reading it."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from capsight.config.sections.data import SourceConfig
from capsight.data.io.file_errors import RefusedFileError
from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.utils.signed_urls import VARIABLE

_REQUESTS_AT_ONCE = 16


def data_fingerprint(
    path: str, config: SourceConfig, base: str | os.PathLike[str] = "", strict: bool = False
) -> str:
    """A digest of the files' names, sizes and versions. For `strict`, see `Location.stamp`."""
    place = Location.of(path, base)
    place = place.within(config.files) if config.files else place
    places = place.expand() if config.files or place.is_pattern else [place]
    # Credentials that have expired say nothing about the data.
    is_absent = (first := places[0]).fs and not (first.is_dir() or first.is_file())
    if is_absent and isinstance(error := first.absent(""), RefusedFileError):
        remedy = f"If it needs a signature, give the signed URL in params.yaml or in {VARIABLE}."
        raise CapsightError(f"{error} {remedy}") from error
    places += [Location.of(config.images, base)] if config.images else []
    digest, stamp_of = hashlib.sha256(), partial(Location.stamp, strict=strict)
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for place in places:
            for prefix, names in place.walk() if place.is_dir() else [("", [""])]:
                files = [place / (prefix + name) if name else place for name in names]
                stamps = pool.map(stamp_of, files) if place.fs else map(stamp_of, files)
                for file, stamp in zip(files, stamps, strict=True):
                    digest.update(ascii((str(file), stamp)).encode())
    return digest.hexdigest()


def stamps_digest(paths: Iterable[str]) -> str:
    """A digest of these local files' strict stamps."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(ascii((path, Location(path).stamp(strict=True))).encode())
    return digest.hexdigest()
