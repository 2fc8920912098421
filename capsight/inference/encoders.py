"""A network's towers for inference. A frozen one runs in low precision where that is safe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsight.config.fingerprint import fingerprint
from capsight.config.sections.towers import FULLY_TRAINED, PINS, backbone_family
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.frozen.precisions import low_precisions
from capsight.inference.frozen.runner import TowerRunner
from capsight.models.backbones.base import Features
from capsight.models.backbones.stem import StemTokens
from capsight.models.cuda_settings import cuda_kernels
from capsight.models.deferred import real_tower, weight_count
from capsight.models.network import Network
from capsight.models.published.text_tower import TextTower
from capsight.plugins import BACKBONES


class _BackboneGraph(nn.Module):
    """Gives only what the heads read, so that nothing else can fail a check."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.backbone = real_tower(network.backbone)
        self._on_grid = network.on_grid if network.map_shape else None

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        feature_map, pooled = self.backbone.extract_features(images)
        return (pooled, self._on_grid(feature_map)) if self._on_grid else (pooled,)


class _TextTowerGraph(nn.Module):
    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower = real_tower(tower)

    def forward(self, ids: Tensor) -> tuple[Tensor, ...]:
        return (self.tower.encode(input_ids=ids),)


class TowerEncoder(ABC):
    """A tower on its device, in evaluation mode."""

    _name: str
    _graph: Callable[[], nn.Module]

    def __init__(self, cache: FeatureCache, network: Network, tower: nn.Module) -> None:
        self._cache, self._tower = cache, tower
        self._device = next(
            iter([*network.parameters(), *network.buffers()]), torch.empty(0)
        ).device

    @property
    def identity(self) -> tuple[Any, ...]:
        """The name of its features in the cache, which a failed check changes."""
        if not self._cache.is_on_disk:
            return ()
        return (*self._exact_identity, *(self._runner.cache_key if self._runner else ()))

    @property
    def is_in_low_precision(self) -> bool:
        return bool(self._runner and self._runner.cache_key)

    def check(self, new: Sequence[Any], inputs_of: Callable[[list[Any]], Iterable[Tensor]]) -> None:
        """Call this before encoding new inputs. If a check is due, some of them are its sample."""
        if self._runner and (count := self._runner.inputs_to_check(len(new))):
            places = np.linspace(0, len(new) - 1, count).astype(int)
            if batches := [batch for batch in inputs_of([new[at] for at in places]) if len(batch)]:
                with cuda_kernels():
                    self._runner.check(self._graph, torch.cat(batches), self._compared)

    def _compared(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs

    def __str__(self) -> str:
        return str(self._runner or "fp32")

    @cached_property
    @abstractmethod
    def _exact_identity(self) -> tuple[Any, ...]:
        """The name of its fp32 features. The last part is the preprocessing."""

    @property
    @abstractmethod
    def _shapes(self) -> tuple[Any, ...]:
        """The sizes of its graph's input and outputs. Empty if it may not run in low precision."""

    @cached_property
    def _runner(self) -> TowerRunner | None:
        shapes = self._shapes
        if not (precisions := shapes and low_precisions(self._device, weight_count(self._tower))):
            return None
        identity = (*self._exact_identity[:-1], *shapes)
        if (key := (identity, self._device)) not in self._cache.runners:
            runner = TowerRunner(self._name, identity, self._device, precisions, self._cache.report)
            self._cache.runners[key] = runner
        return self._cache.runners[key]


class StemEncoder(TowerEncoder):
    """The frozen blocks of a backbone whose last blocks are trained."""

    _name = "image tower"

    def __init__(self, cache: FeatureCache, network: Network, view: Preprocessing) -> None:
        stem = network.stem
        assert stem
        super().__init__(cache, network, stem)
        self._network, self._view, self._graph = network, view, lambda: stem

    @torch.no_grad()
    def __call__(self, images: Tensor) -> StemTokens:
        with cuda_kernels():
            found = self._runner(self._graph, images) if self._runner else self._tower(images)
        return StemTokens(*found)

    def _compared(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """A few huge values would hide the error of the tokens themselves."""
        return [self._network.features(StemTokens(*outputs)).pooled]

    @cached_property
    def _exact_identity(self) -> tuple[Any, ...]:
        view = self._view.model_dump_json(exclude_defaults=True)
        return "stem", self._cache.weights_digest(self._tower), view

    @property
    def _shapes(self) -> tuple[Any, ...]:
        return (self._view.size,)


class BackboneEncoder(TowerEncoder):
    _name = "image tower"

    def __init__(self, cache: FeatureCache, network: Network, view: Preprocessing) -> None:
        super().__init__(cache, network, network.backbone)
        self._network, self._view = network, view
        self._graph = partial(_BackboneGraph, network)
        self.stem = StemEncoder(cache, network, view) if network.stem else None

    @property
    def identity(self) -> tuple[Any, ...]:
        return (*super().identity, *(self.stem.identity if self.stem else ()))

    @property
    def is_in_low_precision(self) -> bool:
        return self.stem.is_in_low_precision if self.stem else super().is_in_low_precision

    def check(self, new: Sequence[Any], inputs_of: Callable[[list[Any]], Iterable[Tensor]]) -> None:
        check = self.stem.check if self.stem else super().check
        check(new, inputs_of)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Features:
        if self.stem:
            return self._network.features(self.stem(images))
        if not self._runner:
            return self._network.features(images)
        with cuda_kernels():
            pooled, *maps = self._runner(self._graph, images)
        return Features(maps[0] if maps else pooled[:, :, None, None], pooled)

    @cached_property
    def _exact_identity(self) -> tuple[Any, ...]:
        shape = self._network.architecture
        backbone = fingerprint(shape.model.backbone, "pretrained", *FULLY_TRAINED, *PINS)
        backbone += "".join(BACKBONES.code_of(backbone_family(shape.model.backbone.name)).values())
        view = self._view.model_dump_json(exclude_defaults=True)
        return backbone, shape.pooling, self._cache.weights_digest(self._tower), view

    @property
    def _shapes(self) -> tuple[Any, ...]:
        is_frozen = self._network.architecture.model.backbone.frozen
        return (self._view.size, self._network.map_shape) if is_frozen else ()


class TextTowerEncoder(TowerEncoder):
    _name = "text tower"
    _tower: TextTower

    def __init__(self, cache: FeatureCache, network: Network) -> None:
        super().__init__(cache, network, network.text_tower)
        self._is_frozen = bool(network.frozen_text_tower)
        self._graph = partial(_TextTowerGraph, self._tower)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        if not self._runner:
            return self._tower(texts)
        return self._runner(self._graph, self.ids(texts))[0]

    def ids(self, texts: Sequence[str]) -> Tensor:
        return self._tower.tokenized(texts)["input_ids"]

    @cached_property
    def _exact_identity(self) -> tuple[Any, ...]:
        reading = self._tower.reading.model_dump_json(exclude_defaults=True)
        return self._cache.weights_digest(self._tower), reading

    @property
    def _shapes(self) -> tuple[Any, ...]:
        """Empty unless texts are padded to a fixed length: a few tokens cost little in fp32."""
        is_long = self._is_frozen and self._tower.has_fixed_length
        return (self._tower.reading.max_length,) if is_long else ()
