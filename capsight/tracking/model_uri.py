"""Finds a MODEL: a bundle's or a version's folder, a registry address, or a published model."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import read_header
from capsight.serving.version_folder import checked_bundle
from capsight.tracking.address import PUBLISHED, StoreAddress, is_registry_address
from capsight.tracking.lookup import StoredVersion, embedded_version, logged_model_id
from capsight.tracking.published_models import published_bundle
from capsight.tracking.version_files import bundle_in_place, copy_sharing
from capsight.utils.files import folder_digest, keep_newest, replacing, user_cache
from capsight.utils.locks import locked

_DOWNLOADS_KEPT = 8


@dataclass(frozen=True)
class Identified:
    folder: Path
    name: str
    """The version's address, whatever alias it was given by; or its folder."""
    digest: str
    version: int | None = None
    run_id: str | None = None
    model_id: str | None = None
    """The id of its logged model."""

    @cached_property
    def bundle(self) -> Bundle:
        """The bundle for inference alone. `Bundle.load` gives one with all its weights."""
        return Bundle.load(self.folder, defer=True)


def identify(model: str, store: StoreAddress) -> Identified:
    if model.startswith(PUBLISHED):
        address, folder = published_bundle(model)
        return Identified(folder, address, folder_digest(folder))
    if not is_registry_address(model):
        read_header(folder := bundle_folder(model, store))  # Before some other folder is hashed.
        return Identified(folder.absolute(), str(Path(model).absolute()), folder_digest(folder))
    version, folder = _registered(model, store)
    facts = (version.digest, version.version, version.run_id, logged_model_id(version.source))
    return Identified(folder, version.address, *facts)


def open_bundle(model: str, store: StoreAddress) -> Bundle:
    return Bundle.load(bundle_folder(model, store))


def bundle_folder(model: str, store: StoreAddress, base: Path = Path()) -> Path:
    if is_registry_address(model):
        return _registered(model, store)[1]
    if model.startswith(PUBLISHED):
        return published_bundle(model)[1]
    folder = base / Path(model).expanduser()
    return checked_bundle(folder) if (folder / "MLmodel").is_file() else folder


def version_at(address: str, store: StoreAddress) -> StoredVersion:
    """The version that an address means now. None of its files is read."""
    if version := embedded_version(store, address):
        return version
    # Only here, so that a folder opens where MLflow is not installed.
    from capsight.tracking.registry import as_stored, find_version
    from capsight.tracking.store import open_store

    with open_store(store) as client:
        return as_stored(client, find_version(client, address))


def _registered(address: str, store: StoreAddress) -> tuple[StoredVersion, Path]:
    version = version_at(address, store)
    return version, bundle_in_place(version) or _downloaded(version, store)


def _downloaded(version: StoredVersion, store: StoreAddress) -> Path:
    """A server's bundle, which is kept in the user's cache."""
    from capsight.tracking.registry import fetched_bundle, find_version
    from capsight.tracking.store import open_store

    name = version.digest if version.digest.isalnum() else "unknown"
    folder = user_cache() / "bundles" / name
    with locked(folder.with_name(".lock")):
        if folder_digest(folder) != version.digest:
            with (
                open_store(store) as client,
                fetched_bundle(client, find_version(client, version.address)) as fetched,
            ):
                shutil.rmtree(folder, ignore_errors=True)
                others = list(folder.parent.glob("[!.]*"))
                with replacing(folder, ".draft") as draft:
                    for file in (path for path in fetched.rglob("*") if path.is_file()):
                        copy_sharing(fetched, file.relative_to(fetched), draft, others)
        with suppress(OSError):
            folder.touch()
        keep_newest(folder.parent, _DOWNLOADS_KEPT)
    return folder
