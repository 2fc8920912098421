"""A bundle: weights, architecture, tokenizer and preprocessing, loadable with nothing else."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from capsight.config.schema import Config, StartConfig
from capsight.config.sections.images import ImagesConfig
from capsight.data.pixel_range import PixelRange
from capsight.data.text.tokenizer import Tokenizer
from capsight.data.transforms.preprocessing import PerPixel, Preprocessing
from capsight.errors import CapsightError
from capsight.inference.bundle_header import BundleHeader, read_header, write_header
from capsight.models.adaptation import LORA, has_lora, merge_lora
from capsight.models.architecture import Architecture
from capsight.models.backbones.base import IMAGENET, PixelStatistics, View
from capsight.models.family import Family
from capsight.models.network import Network, build_network, seeded
from capsight.models.towers import NO_TOWERS, Towers
from capsight.models.weights import (
    changing_weights,
    copy_strictly,
    distinct_weights,
    read_safetensors,
    write_safetensors,
)
from capsight.plugins import OBJECTIVES

_WEIGHTS = "weights.safetensors"
_FROZEN = "frozen_backbone.safetensors"
"""A file apart, which is the same in every version and so is stored once."""
_OPTIMIZER = "optimizer.safetensors"
# BigDL's: BGR minus (104, 117, 123), times 1/128.
_BGR_128 = PixelStatistics((104 / 255, 117 / 255, 123 / 255), (128 / 255,) * 3)


@dataclass(frozen=True)
class Bundle:
    network: Network
    tokenizer: Tokenizer | None
    preprocessing: Preprocessing
    seed: int
    """The seed of the random weights, so that the untrained backbone can be built again."""
    classes: tuple[str, ...] = ()
    """The names of a classifier's outputs."""
    optimizer_state: dict[str, Tensor] | None = None
    start_from: StartConfig | None = None
    """The earlier model that it was tuned from."""
    text_cutoff: float | None = None
    """The cosine below which an image is unrelated to a text, if it was calibrated."""

    @classmethod
    def untrained(
        cls,
        config: Config,
        tokenizer: Tokenizer | None,
        classes: Sequence[str] = (),
        **options: Any,
    ) -> "Bundle":
        objective, model = OBJECTIVES.load(config.model.objective), config.model
        tokenizer = tokenizer if objective.needs_vocabulary(model) else None
        outputs = objective.output_size(model, len(tokenizer or ()), len(classes))
        bundle = cls.blank(config, outputs, **options)
        return replace(bundle, tokenizer=tokenizer, classes=() if tokenizer else tuple(classes))

    @property
    def family(self) -> Family:
        """The model's methods: `encode_image`, and whichever others it has."""
        family = self.network.objective.family if self.network.has_head else Family
        return family(self.network, self.tokenizer, self.classes)

    @classmethod
    def blank(
        cls,
        config: Config,
        outputs: int,
        towers: Towers = NO_TOWERS,
        publisher_pooling: bool = False,
    ) -> "Bundle":
        """Random weights, but for `towers`, and no tokenizer. With no outputs, a backbone alone."""
        architecture = Architecture(
            model=config.model,
            vocabulary_size=outputs,
            max_length=config.tokenize.max_length,
            image_size=config.images.resolution,
            pooling="own" if publisher_pooling else "mean",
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
        return cls(build_network(architecture, seed, towers), None, preprocessing, seed)

    def normalizing(
        self, statistics: PixelStatistics, bgr: bool = False, per_pixel: PerPixel | None = None
    ) -> "Bundle":
        changes = statistics._asdict() | {"bgr": bgr, "per_pixel": per_pixel}
        return replace(self, preprocessing=self.preprocessing.model_copy(update=changes))

    def with_pixel_range(self, pixel_range: PixelRange | None) -> "Bundle":
        changes = {"pixel_range": pixel_range or self.preprocessing.pixel_range}
        return replace(self, preprocessing=self.preprocessing.model_copy(update=changes))

    def viewing(self, view: View | None) -> "Bundle":
        """This bundle with its publisher's preprocessing, unless the settings ask for another."""
        current = self.preprocessing
        if (
            view is None
            or current.resize_to
            or current.transforms != ImagesConfig().eval_transforms
        ):
            return self
        scaled = view._replace(
            size=current.size, resize_to=view.resize_to * current.size // view.size
        )
        return replace(self, preprocessing=current.model_copy(update=scaled._asdict()))

    def as_untrained(self) -> "Bundle":
        """This bundle with the random weights that its seed gives."""
        with seeded(self.seed):
            towers = self.network.towers.untrained()
        return replace(
            self, network=build_network(self.network.architecture, self.seed, towers).eval()
        )

    def merged(self) -> "Bundle":
        """This bundle with the LoRA of its encoders merged into a copy of their layers."""
        if not any(has_lora(tower) for tower, _ in self.network.configured_towers()):
            return self
        for tower, _ in (network := copy.deepcopy(self.network)).configured_towers():
            merge_lora(tower)
        return replace(self, network=network, optimizer_state=None)

    @property
    def is_adapted(self) -> bool:
        """Whether it started from published weights, or from an earlier model."""
        return bool(self.start_from or self.network.architecture.model.backbone.pretrained)

    @property
    def origins(self) -> dict[str, str]:
        """The weights that it started from, by the part that took them."""
        model, found = self.network.architecture.model, {}
        if self.start_from:
            part = "backbone" if self.start_from.backbone_only else "model"
            found[part] = f"{self.start_from.path}, sha256 {self.start_from.sha256}"
        elif model.backbone.pretrained:
            found["backbone"] = model.backbone.source
        if self.network.towers.text:
            text_tower = model.contrastive.text_tower
            found["text_tower"] = (text_tower if text_tower.is_named else model.backbone).source
        return found

    def save(self, folder: Path) -> None:
        """The header goes last: a folder without it is not taken for a bundle."""
        whole = self.merged()
        folder.mkdir(parents=True, exist_ok=True)
        whole.network.towers.save(folder)
        weights, backbone = _outside_towers(whole.network), self.network.architecture.model.backbone
        names = [name for name in weights if name.startswith("visual.")]
        if names and backbone.frozen and self.is_adapted:
            write_safetensors({name: weights.pop(name) for name in names}, folder / _FROZEN)
        whole._write(folder, weights, is_partial=False)

    def progress(self) -> dict[str, Tensor]:
        """The weights that a checkpoint needs: not those that are frozen and can be fetched."""
        if not self._is_saved_in_part:
            return distinct_weights(self.network)
        return changing_weights(self.network)

    def with_optimizer(self, state: dict[str, Tensor]) -> "Bundle":
        return replace(self, optimizer_state=state)

    def save_progress(self, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._write(folder, weights or self.progress(), self._is_saved_in_part)

    def restored(self, folder: Path) -> "Bundle":
        """What `save_progress` stored. If that is partial, it is put into this very network."""
        if not read_header(folder).is_partial:
            return Bundle.load(folder)
        copy_strictly(self.progress(), read_safetensors(folder / _WEIGHTS), folder / _WEIGHTS)
        return replace(self, optimizer_state=_optimizer_state(folder))

    @property
    def _is_saved_in_part(self) -> bool:
        is_all_trained = all(parameter.requires_grad for parameter in self.network.parameters())
        shape = self.network.architecture
        backbone = shape.model.backbone
        if backbone.pretrained and backbone.name.startswith("timm/") and shape.pooling == "mean":
            return False  # An earlier release began this run. Built again, it would pool otherwise.
        return any(self.network.towers) or (self.is_adapted and not is_all_trained)

    def _write(self, folder: Path, weights: Mapping[str, Tensor], is_partial: bool) -> None:
        write_safetensors(weights, folder / _WEIGHTS)
        if self.tokenizer:
            self.tokenizer.save(folder)
        if self.optimizer_state:
            write_safetensors(self.optimizer_state, folder / _OPTIMIZER)
        header = BundleHeader(
            architecture=self.network.architecture,
            preprocessing=self.preprocessing,
            seed=self.seed,
            has_tokenizer=self.tokenizer is not None,
            classes=self.classes,
            start_from=self.start_from,
            is_partial=is_partial,
            text_cutoff=self.text_cutoff,
        )
        write_header(header, folder)

    @classmethod
    def load(cls, folder: Path, defer: bool = False) -> "Bundle":
        """`defer` is for inference alone: frozen towers stay in the folder until they are run."""
        header = read_header(folder)
        if header.is_partial:
            raise CapsightError(
                f"{folder} is a run's checkpoint, which leaves out its frozen weights. "
                "Finish that run, or stop it with Ctrl-C to get a whole bundle."
            )
        towers = Towers.load(folder, header.architecture, defer)
        network = build_network(header.architecture, header.seed, towers)
        weights = read_safetensors(folder / _FROZEN) if (folder / _FROZEN).exists() else {}
        weights |= read_safetensors(folder / _WEIGHTS)
        copy_strictly(_outside_towers(network), weights, folder / _WEIGHTS)
        tokenizer = Tokenizer.load(folder) if header.has_tokenizer else None
        if tokenizer:
            check_tokenizer_fits(tokenizer, header.architecture, folder)
        stored = (header.preprocessing, header.seed, header.classes, _optimizer_state(folder))
        return cls(network.eval(), tokenizer, *stored, header.start_from, header.text_cutoff)


def _outside_towers(network: Network) -> dict[str, Tensor]:
    """The weights that no tower's folder holds: the heads, and a language model's LoRA."""
    inside = tuple(
        f"{name}." for name, module in network.named_modules() if module in network.towers
    )
    weights = distinct_weights(network).items()
    return {name: v for name, v in weights if LORA in name or not name.startswith(inside)}


def _optimizer_state(folder: Path) -> dict[str, Tensor] | None:
    return read_safetensors(folder / _OPTIMIZER) if (folder / _OPTIMIZER).exists() else None


def check_tokenizer_fits(tokenizer: Tokenizer, architecture: Architecture, source: Path) -> None:
    if len(tokenizer) != architecture.vocabulary_size:
        raise CapsightError(
            f"{source}: the tokenizer has {len(tokenizer)} pieces and the model "
            f"{architecture.vocabulary_size}. Use the tokenizer that the model was trained with."
        )
