"""Opens a MODEL, be it a bundle folder or a registry address."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from capsight.bundle import Bundle
from capsight.files import folder_digest
from capsight.workspace.environment import is_registry_address


class Opened(NamedTuple):
    bundle: Bundle
    sha256: str


def open_bundle(model: str) -> Opened:
    place: AbstractContextManager[Path] = nullcontext(Path(model))
    if is_registry_address(model):
        # Only here, so that a folder opens where MLflow is not installed.
        from capsight.tracking.registry import downloaded_bundle

        place = downloaded_bundle(model)
    with place as folder:
        return Opened(Bundle.load(folder), folder_digest(folder))
