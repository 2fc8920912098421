"""Stand-ins for a bundle's frozen towers, which load a tower only if torch has to run it.

Importing and loading them takes seconds, and is not needed where features are cached or a tower
has been converted. They are for inference alone: they have no weights to train or to save.
"""

from collections.abc import Callable, Sequence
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
from capsight.models.published.transformers_models import stored
from capsight.models.weights import weights_digest
from capsight.utils.files import folder_digest, read_if_sound, read_json, user_cache, write_json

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
        if known := read_if_sound(memo, FORMAT_VERSION, *TowerFacts._fields):
            self.facts = TowerFacts(*(known[name] for name in TowerFacts._fields))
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

    @cached_property
    def _backend(self) -> Any:
        """The tokenizer without transformers, which loads it in a fifth of the time.

        None unless its file says all: a model's own class adds steps of its own.
        """
        from tokenizers import Tokenizer

        with stored(self._folder):
            settings = read_json(self._folder / "tokenizer_config.json")
            sides = {settings.get(f"{step}_side", "right") for step in ("padding", "truncation")}
            is_generic = settings.get("tokenizer_class") == "TokenizersBackend"
            if not (self.has_fixed_length and is_generic and sides == {"right"}):
                return None
            backend = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
            length, pad = self.reading.max_length, settings["pad_token"]
            backend.enable_padding(pad_id=backend.token_to_id(pad), length=length)
        return backend

    def lengths(self, texts: Sequence[str]) -> list[int]:
        if not self._backend:
            return super().lengths(texts)
        self._backend.no_truncation()
        return [sum(found.attention_mask) for found in self._backend.encode_batch(list(texts))]

    def tokenized(self, texts: Sequence[str]) -> dict[str, Tensor]:
        if not self._backend:
            return super().tokenized(texts)
        self._backend.enable_truncation(self.reading.max_length)
        return {"input_ids": torch.tensor([e.ids for e in self._backend.encode_batch(list(texts))])}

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
