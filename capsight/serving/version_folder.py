"""The folder of a registered version, as MLflow downloads it."""

from pathlib import Path

from capsight.config.documents import flatten, read_document
from capsight.errors import CapsightError
from capsight.utils.files import folder_digest

DIGEST_TAG = "bundle_sha256"


VERSION_FILE = "version.txt"
"""Beside a version's MLmodel file: its address, which a served model has no other way to know."""


def checked_bundle(version: Path) -> Path:
    """The bundle in a version's folder. The earliest versions hold no digest to check it by."""
    facts = flatten(read_document(version / "MLmodel"))
    if not isinstance(data := facts.get("flavors.python_function.data"), str):
        raise CapsightError(f"{version} was not registered by capsight. Check the path.")
    if (digest := facts.get(f"metadata.{DIGEST_TAG}")) and digest != folder_digest(version / data):
        raise CapsightError(
            f"{version / data}: these files are not those that were registered. "
            "Restore them, or download the version again."
        )
    return version / data
