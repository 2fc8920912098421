"""`bundle.json`, written in the oldest format version that can hold it."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from itertools import product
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
"""Version 3 is for a bundle that needs plug-ins, and later ones for those that use their keys."""
_HEADER = "bundle.json"
_SINCE_4 = {
    (): ("start_from", "is_partial"),
    ("architecture",): ("pooling",),
    ("architecture", "model"): ("contrastive",),
    ("architecture", "model", "head"): ("grid",),
    ("architecture", "model", "backbone"): (
        "trained_blocks",
        "lora_rank",
        "revision",
        "folder",
        "sha256",
    ),
    ("preprocessing",): ("interpolation", "squash", "floor_crop"),
}


_SINCE_5 = {("preprocessing",): ("pixel_range",)}


class Header(Section):
    format_version: int = FORMAT_VERSION
    architecture: Architecture
    preprocessing: Preprocessing
    seed: int
    has_tokenizer: bool = True
    classes: tuple[str, ...] = ()
    plugins: dict[str, str] = Field(default={}, exclude_if=lambda own: not own)
    """The package of its `backbone` and of its `objective`, to tell a user what to install."""
    start_from: StartConfig | None = None
    is_partial: bool = False
    """It holds only what training changes. The rest is in the weights that the run started from."""


def write_header(header: Header, folder: Path, preprocesses_text: bool = False) -> None:
    """`preprocesses_text`: its text tower has a prompt or lower-cases, as since version 6."""
    parts = _plugin_names(header.architecture.model.model_dump())
    packages = {own.what: own.package_of(name) for own, name in parts if name in own}
    plugins = {what: package for what, package in packages.items() if package}
    document = header.model_copy(update={"plugins": plugins}).model_dump(mode="json")
    version = 3 if plugins else 2
    if OBJECTIVES.load(header.architecture.model.objective).embeds_text:
        version = 4
    for since, (path, keys) in (*product([4], _SINCE_4.items()), *product([5], _SINCE_5.items())):
        section: Any = reduce(getattr, path, header)
        for key in keys:
            if getattr(section, key) == type(section).model_fields[key].default:
                del reduce(dict.__getitem__, path, document)[key]
            else:
                version = since
    write_json(folder / _HEADER, document | {"format_version": 6 if preprocesses_text else version})


def read_header(folder: Path) -> Header:
    path = folder / _HEADER
    if not path.is_file():
        raise CapsightError(
            f"{folder} is not a bundle: it has no {_HEADER}. Give a folder such as "
            "artifacts/model, or an address such as models:/capsight@candidate."
        )
    stored = read_versioned(path, FORMAT_VERSION, remedy="Restore the file.")
    _require_plugins(stored, folder)
    try:
        return Header.model_validate(stored)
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
