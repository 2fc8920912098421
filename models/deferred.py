"""Stand-ins for a bundle's frozen towers, which load a tower only if torch has to run it.

Importing and loading them takes seconds, and is not needed where features are cached or a tower
has been converted. They are for inference alone: they have no weights to train or to save.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsight.errors import CapsightError
from capsight.models.backbones.base import Backbone, Features
from capsight.models.backbones.hugging_face import HuggingFaceBackbone
from capsight.models.published.text_tower import TextTower, stored_reading, stored_tokenizer
from capsight.models.weights import weights_digest
from capsight.utils.files import folder_digest, read_if_sound, user_cache, write_json

FORMAT_VERSION = 1


class TowerFacts(NamedTuple):
    """What a network asks of a tower before it runs it."""

    weights_digest: str
    weights: int
    width: int
    map_shape: list[int]
    has_fixed_length: bool


class DeferredTower(nn.Module):
    def __init__(self, folder: Path, load: Callable[[Path], Any], image_size: int = 0) -> None:
        """The first time that these files are seen, the tower is loaded to learn its facts."""
        nn.Module.__init__(self)
        self._folder, self._load, self._digest = folder, load, folder_digest(folder)
        self.register_buffer("_placed", torch.empty(0), persistent=False)
        memo = user_cache() / "tower_facts" / f"{self._digest}-{image_size}.json"
        if stored := read_if_sound(memo, FORMAT_VERSION, *TowerFacts._fields):
            self.facts = TowerFacts(*(stored[name] for name in TowerFacts._fields))
            return
        self.facts = _facts_of(self.loaded(), image_size)
        with suppress(OSError):
            write_json(memo, {"format_version": FORMAT_VERSION, **self.facts._asdict()})

    def loaded(self) -> Any:
        """The real tower, on the device that this one was put on."""
        return self._tower.to(self.get_buffer("_placed").device)

    @cached_property
    def _tower(self) -> Any:
        tower = self._load(self._folder).requires_grad_(False).eval()
        if folder_digest(self._folder) != self._digest:
            raise CapsightError(f"{self._folder} has changed since it was opened. Open it again.")
        return tower


class DeferredBackbone(DeferredTower, HuggingFaceBackbone):
    def __init__(self, folder: Path, image_size: int) -> None:
        super().__init__(folder, HuggingFaceBackbone.load, image_size)

    def measure(self, image_size: int) -> Features:
        return Features(torch.zeros(1, *self.facts.map_shape), torch.zeros(1, self.facts.width))

    def map_and_pooled(self, images: Tensor) -> Features:
        return self.loaded().map_and_pooled(images)


class DeferredTextTower(DeferredTower, TextTower):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, TextTower.load)
        self.reading = stored_reading(folder)

    @cached_property
    def _tokenizer(self) -> Any:
        return stored_tokenizer(self._folder)

    @property
    def width(self) -> int:
        return self.facts.width

    @property
    def has_fixed_length(self) -> bool:
        return self.facts.has_fixed_length

    def encode(self, **inputs: Tensor) -> Tensor:
        return self.loaded().encode(**inputs)


def real_tower(tower: nn.Module) -> Any:
    return tower.loaded() if isinstance(tower, DeferredTower) else tower


def weight_count(tower: nn.Module) -> int:
    if isinstance(tower, DeferredTower):
        return tower.facts.weights
    return sum(parameter.numel() for parameter in tower.parameters())


def _facts_of(tower: Backbone | TextTower, image_size: int) -> TowerFacts:
    identity = weights_digest(tower), weight_count(tower)
    if isinstance(tower, TextTower):
        return TowerFacts(*identity, tower.width, [], tower.has_fixed_length)
    feature_map, pooled = tower.measure(image_size)
    return TowerFacts(*identity, pooled.shape[1], list(feature_map.shape[1:]), True)
