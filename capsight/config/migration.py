"""Reads a params.yaml of an earlier format version. The file itself is left as it is.

Version 1 has no `format_version`. Its defaults were the published recipe, and two keys differed.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsight.config.documents import flatten
from capsight.config.preset_files import PUBLISHED_RECIPE, preset_overrides
from capsight.errors import CapsightError

FORMAT_VERSION, VERSION_KEY = 2, "format_version"
RENAMED = {
    "train.pooling": "train.length_bucketing",
    "train.cudnn_deterministic": "train.deterministic",
}


def migrated(document: dict[str, Any], source: str | Path) -> dict[str, Any]:
    """Brings the document to the current version in place, which keeps its line numbers."""
    version = document.pop(VERSION_KEY, 1)
    if version not in range(1, FORMAT_VERSION + 1):
        raise CapsightError(
            f"{source}: {VERSION_KEY} is {version}, and this capsight reads 1 to "
            f"{FORMAT_VERSION}. Upgrade capsight, or correct that line."
        )
    if version == 1:
        for dotted, default in preset_overrides(PUBLISHED_RECIPE).items():
            _set_default(document, dotted.split("."), default)
    rename_keys(document)
    return document


def rename_keys(document: dict[str, Any]) -> None:
    if isinstance(train := document.get("train"), dict):
        if "pooling" in train:
            train["length_bucketing"] = train.pop("pooling")
        if exact := train.pop("cudnn_deterministic", False):
            train["deterministic"] = exact


def _set_default(section: Any, keys: list[str], default: Any) -> None:
    """A section of the wrong type is left for validation to explain."""
    if isinstance(section, dict):
        inner = section.setdefault(keys[0], {} if keys[1:] else default)
        if keys[1:]:
            _set_default(inner, keys[1:], default)


def with_current_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by today's dotted keys, from a sweep file, an override or a stored run."""
    current: dict[str, Any] = {}
    for key, value in flatten(settings).items():
        old = next((old for old in RENAMED if f"{key}.".startswith(f"{old}.")), None)
        new = RENAMED[old] + key.removeprefix(old) if old else key
        # Of the two keys that became `deterministic`, a true one wins.
        if current.get(new) not in (True, "true"):
            current[new] = value
    return current
