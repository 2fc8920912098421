"""Opens a MODEL: a bundle folder, a version's folder as MLflow downloads it, or an address."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from capsight.inference.bundle import Bundle
from capsight.serving.version_folder import DIGEST_TAG, checked_bundle
from capsight.tracking.address import StoreAddress, is_registry_address
from capsight.utils.files import folder_digest


class Identified(NamedTuple):
    bundle: Bundle
    name: str
    """The version's address, whatever alias it was given by; or its folder."""
    digest: str
    version: int | None = None
    run_id: str | None = None
    model_id: str | None = None
    """The id of its logged model."""


def open_identified(model: str, store: StoreAddress) -> Identified:
    if not is_registry_address(model):
        with bundle_folder(model, store) as folder:
            return Identified(
                Bundle.load(folder), str(Path(model).absolute()), folder_digest(folder)
            )
    from capsight.tracking.registry import address_of, fetched_bundle, find_version, logged_model_id
    from capsight.tracking.store import open_store

    with (
        open_store(store) as client,
        fetched_bundle(client, version := find_version(client, model)) as folder,
    ):
        facts = (
            version.tags[DIGEST_TAG],
            int(version.version),
            version.run_id,
            logged_model_id(version),
        )
        return Identified(Bundle.load(folder), address_of(version), *facts)


def open_bundle(model: str, store: StoreAddress) -> Bundle:
    with bundle_folder(model, store) as folder:
        return Bundle.load(folder)


@contextmanager
def bundle_folder(model: str, store: StoreAddress, base: Path = Path()) -> Iterator[Path]:
    if is_registry_address(model):
        # Only here, so that a folder opens where MLflow is not installed.
        from capsight.tracking.registry import downloaded_bundle

        with downloaded_bundle(model, store) as folder:
            yield folder
    else:
        folder = base / Path(model).expanduser()
        yield checked_bundle(folder) if (folder / "MLmodel").is_file() else folder
