"""`bundle.json`: a bundle's architecture, preprocessing and origins."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from capsight.config.base import Section
from capsight.config.schema import StartConfig
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError, printable
from capsight.models.architecture import Architecture
from capsight.plugins import BACKBONES, OBJECTIVES, Registry
from capsight.utils.files import read_versioned, write_json

FORMAT_VERSION = 6
"""Each version only added keys, which an earlier header gets at their defaults."""
_HEADER = "bundle.json"


class BundleHeader(Section):
    format_version: int = FORMAT_VERSION
    architecture: Architecture
    preprocessing: Preprocessing
    seed: int
    has_tokenizer: bool = True
    classes: tuple[str, ...] = ()
    plugins: dict[str, str] = Field(default={})
    """The package of its `backbone` and of its `objective`, to tell a user what to install."""
    start_from: StartConfig | None = None
    is_partial: bool = False
    """Whether the bundle holds only what training changes, and not the frozen weights."""
    text_cutoff: float | None = None


def write_header(header: BundleHeader, folder: Path) -> None:
    parts = _plugin_names(header.architecture.model.model_dump())
    packages = {kind.what: kind.package_of(name) for kind, name in parts if name in kind}
    plugins = {what: package for what, package in packages.items() if package}
    write_json(folder / _HEADER, header.model_dump(mode="json") | {"plugins": plugins})


def read_header(folder: Path) -> BundleHeader:
    path = folder / _HEADER
    if not path.is_file():
        raise CapsightError(
            f"{folder} is not a bundle: it has no {_HEADER}. Give a folder such as "
            "artifacts/model, or an address such as models:/capsight@candidate."
        )
    stored = read_versioned(path, FORMAT_VERSION, remedy="Restore the file.")
    _require_plugins(stored, folder)
    try:
        return BundleHeader.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise CapsightError(f"{path}, {place}: {problem['msg']}. Restore the file.") from error


def _plugin_names(model: Mapping[str, Any]) -> list[tuple[Registry, str]]:
    family = model["backbone"]["name"].partition("/")[0]
    return [(BACKBONES, family), (OBJECTIVES, model["objective"])]


def _require_plugins(stored: Mapping[str, Any], folder: Path) -> None:
    # A header that is damaged besides is explained by its validation.
    with suppress(KeyError, TypeError, AttributeError):
        for registry, name in _plugin_names(stored["architecture"]["model"]):
            if (package := stored["plugins"].get(registry.what)) and name not in registry:
                raise CapsightError(
                    f"{folder} needs the {registry.what} {printable(name)}, a plug-in. "
                    f"If you trust it, install the package {printable(package)}."
                )
