"""A bundle: weights, architecture, tokenizer and preprocessing, loadable with nothing else."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError
from torch import Tensor

from capsight.config.base import Section
from capsight.config.schema import Config
from capsight.data.text.tokenizer import Tokenizer, load_tokenizer
from capsight.data.transforms.preprocessing import PerPixel, Preprocessing
from capsight.errors import CapsightError, printable
from capsight.models.architecture import Architecture
from capsight.models.backbones.base import IMAGENET, PixelStatistics
from capsight.models.network import Network, build_network
from capsight.models.weights import (
    distinct_weights,
    load_strictly,
    read_safetensors,
    write_safetensors,
)
from capsight.plugins import BACKBONES, OBJECTIVES, Registry
from capsight.utils.files import read_versioned, write_json

FORMAT_VERSION = 3
"""Only a bundle that needs plug-ins is written so; the others are still version 2."""
_HEADER, _WEIGHTS = "bundle.json", "weights.safetensors"
_OPTIMIZER = "optimizer.safetensors"
# BigDL's: BGR minus (104, 117, 123), times 1/128.
_BGR_128 = PixelStatistics((104 / 255, 117 / 255, 123 / 255), (128 / 255,) * 3)


class Header(Section):
    format_version: int
    architecture: Architecture
    preprocessing: Preprocessing
    seed: int
    has_tokenizer: bool = True
    classes: tuple[str, ...] = ()
    plugins: dict[str, str] = Field(default={}, exclude_if=lambda own: not own)
    """The package of its `backbone` and of its `objective`, to tell a user what to install."""


@dataclass(frozen=True)
class Bundle:
    network: Network
    tokenizer: Tokenizer | None
    preprocessing: Preprocessing
    seed: int
    """Of the random weights, so that the untrained backbone can be built again."""
    classes: tuple[str, ...] = ()
    """The names of a classifier's outputs."""
    optimizer_state: dict[str, Tensor] | None = None

    @classmethod
    def untrained(
        cls, config: Config, tokenizer: Tokenizer | None, classes: Sequence[str] = ()
    ) -> "Bundle":
        if OBJECTIVES.load(config.model.objective).uses_labels:
            return replace(cls.blank(config, len(classes)), classes=tuple(classes))
        assert tokenizer is not None
        return replace(cls.blank(config, len(tokenizer)), tokenizer=tokenizer)

    @classmethod
    def blank(cls, config: Config, outputs: int) -> "Bundle":
        """Random weights and no tokenizer. With no outputs, a backbone alone."""
        architecture = Architecture(
            model=config.model,
            vocabulary_size=outputs,
            max_length=config.tokenize.max_length,
            image_size=config.images.resolution,
        )
        bgr = config.images.statistics == "bgr_128"
        preprocessing = Preprocessing(
            size=config.images.resolution,
            transforms=config.images.eval_transforms,
            resize_to=config.images.resize_to,
            bgr=bgr,
            **(_BGR_128 if bgr else IMAGENET)._asdict(),
        )
        seed = config.train.seed
        return cls(build_network(architecture, seed), None, preprocessing, seed)

    def normalizing(
        self, statistics: PixelStatistics, bgr: bool = False, per_pixel: PerPixel | None = None
    ) -> "Bundle":
        changes = statistics._asdict() | {"bgr": bgr, "per_pixel": per_pixel}
        return replace(self, preprocessing=self.preprocessing.model_copy(update=changes))

    def as_untrained(self) -> "Bundle":
        """With the random weights that its seed gives."""
        return replace(self, network=build_network(self.network.architecture, self.seed).eval())

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise CapsightError(
                "This model has no tokenizer. Import its checkpoint again, with --tokenizer."
            )
        return self.tokenizer

    def save(self, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
        """The header goes last: a folder without it is not taken for a bundle."""
        folder.mkdir(parents=True, exist_ok=True)
        write_safetensors(weights or distinct_weights(self.network), folder / _WEIGHTS)
        if self.tokenizer:
            self.tokenizer.save(folder)
        if self.optimizer_state:
            write_safetensors(self.optimizer_state, folder / _OPTIMIZER)
        parts = _plugin_names(self.network.architecture.model.model_dump())
        packages = {own.what: own.package_of(name) for own, name in parts if name in own}
        plugins = {what: package for what, package in packages.items() if package}
        header = Header(
            format_version=FORMAT_VERSION if plugins else 2,
            plugins=plugins,
            architecture=self.network.architecture,
            preprocessing=self.preprocessing,
            seed=self.seed,
            has_tokenizer=self.tokenizer is not None,
            classes=self.classes,
        )
        write_json(folder / _HEADER, header.model_dump(mode="json"))

    @classmethod
    def load(cls, folder: Path) -> "Bundle":
        header = read_header(folder)
        network = build_network(header.architecture, header.seed)
        load_strictly(network, read_safetensors(folder / _WEIGHTS), folder / _WEIGHTS)
        tokenizer = load_tokenizer(folder) if header.has_tokenizer else None
        if tokenizer:
            check_tokenizer_fits(tokenizer, header.architecture, folder)
        state = read_safetensors(folder / _OPTIMIZER) if (folder / _OPTIMIZER).exists() else None
        return cls(
            network.eval(), tokenizer, header.preprocessing, header.seed, header.classes, state
        )


def check_tokenizer_fits(tokenizer: Tokenizer, architecture: Architecture, source: Path) -> None:
    if len(tokenizer) != architecture.vocabulary_size:
        raise CapsightError(
            f"{source}: the tokenizer has {len(tokenizer)} pieces and the model "
            f"{architecture.vocabulary_size}. Use the tokenizer that the model was trained with."
        )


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
