"""A version's files: read in place where the store is on this disk, and large ones stored once."""

import os
import shutil
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from capsight.config.documents import flatten, read_document
from capsight.errors import CapsightError
from capsight.tracking.lookup import StoredVersion
from capsight.utils.files import file_digest, folder_digest, link_file, read_text, replacing

_WORTH_SHARING = 2**19


def local_folder(location: str) -> Path | None:
    """The folder that an artifact URI names, if it is one of this machine's."""
    if location.startswith("file:"):
        return Path(url2pathname(urlsplit(location).path))
    return Path(location) if os.path.isabs(location) else None


def bundle_path(version: StoredVersion, mlmodel: Path) -> str:
    """Where the bundle lies among the version's files, by its file MLmodel."""
    path = _data_path(mlmodel, read_text(mlmodel))
    if not (version.digest and isinstance(path, str)):
        raise CapsightError(f"{version.address} was not registered by capsight. Check the name.")
    return path


@lru_cache
def _data_path(mlmodel: Path, text: str) -> object:
    """The result is kept, since each search asks again and YAML is slow to parse."""
    return flatten(read_document(mlmodel, text=text)).get("flavors.python_function.data")


def as_registered(version: StoredVersion, bundle: Path) -> Path:
    if folder_digest(bundle) != version.digest:
        raise CapsightError(
            f"{version.address}: the files at {version.location} are not those that were "
            "registered. Restore them, or delete the version and register it again."
        )
    return bundle


def bundle_in_place(version: StoredVersion) -> Path | None:
    if (folder := local_folder(version.location)) and (folder / "MLmodel").is_file():
        return as_registered(version, folder / bundle_path(version, folder / "MLmodel"))
    return None


def large_files(bundle: Path) -> list[Path]:
    """The files that are worth sharing between versions, relative to the bundle."""
    files = (path for path in sorted(bundle.rglob("*")) if path.is_file())
    return [path.relative_to(bundle) for path in files if path.stat().st_size >= _WORTH_SHARING]


def copy_sharing(bundle: Path, name: Path, target: Path, others: Iterable[Path]) -> None:
    """Copies a bundle's file into `target`, as a hard link if another bundle has the same bytes.

    Each copy is then whole by itself, and removing one leaves the others as they are.
    """
    source, size = bundle / name, (bundle / name).stat().st_size
    found = (other / name for other in others if (other / name).is_file())
    alike = {facts.st_ino: path for path in found if (facts := path.stat()).st_size == size}
    digest = file_digest(source) if alike else ""
    with replacing(target / name, f".{name.name}.draft") as draft:
        if same := next((path for path in alike.values() if file_digest(path) == digest), None):
            link_file(same, draft)
        else:
            shutil.copyfile(source, draft)
