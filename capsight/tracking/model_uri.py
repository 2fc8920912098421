"""Opens a MODEL, be it a bundle folder or a registry address."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from capsight.inference.bundle import Bundle
from capsight.utils.files import folder_digest
from capsight.workspace.environment import is_registry_address


def open_bundle(model: str) -> Bundle:
    with _bundle_folder(model) as folder:
        return Bundle.load(folder)


def open_with_digest(model: str) -> tuple[Bundle, str]:
    with _bundle_folder(model) as folder:
        return Bundle.load(folder), folder_digest(folder)


def _bundle_folder(model: str) -> AbstractContextManager[Path]:
    if not is_registry_address(model):
        return nullcontext(Path(model))
    # Only here, so that a folder opens where MLflow is not installed.
    from capsight.tracking.registry import downloaded_bundle

    return downloaded_bundle(model)
