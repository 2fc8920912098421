"""A backbone and its objective's heads, under the parameter names of the original VirTex."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from capsight.config.sections.towers import TowerConfig
from capsight.models.adaptation import keep_frozen_statistics
from capsight.models.architecture import Architecture
from capsight.models.backbones.base import Backbone, Features, PoolingBackbone
from capsight.models.backbones.catalog import build_backbone
from capsight.models.backbones.stem import Stem, StemTokens, after_stem
from capsight.models.cuda_settings import cuda_kernels
from capsight.models.hardware import place
from capsight.models.objective import HeadInputs, Objective
from capsight.models.published.text_tower import TextTower
from capsight.models.towers import NO_TOWERS, Towers
from capsight.plugins import OBJECTIVES


class Network(nn.Module):
    def __init__(self, architecture: Architecture, towers: Towers = NO_TOWERS) -> None:
        super().__init__()
        self.architecture, config = architecture, architecture.model
        self.objective: Objective = OBJECTIVES.load(config.objective)(architecture)
        self.towers = towers
        backbone = towers.image or build_backbone(config.backbone, architecture.image_size)
        if isinstance(backbone, PoolingBackbone) and not towers.image:
            backbone.pools_itself = architecture.pooling == "own"
        feature_map, pooled = backbone.measure(architecture.image_size)
        self.feature_size, self.pooled_size = feature_map.shape[1], pooled.shape[1]
        # The shape of the map that the heads read, if they read one.
        map_shape = tuple(self.on_grid(feature_map).shape[1:])
        self.map_shape = map_shape if self.objective.reads_map else None
        self.visual = nn.ModuleDict({"cnn": backbone.requires_grad_(not config.backbone.frozen)})
        if text := towers.text:
            self.text_tower = text.requires_grad_(not config.contrastive.text_tower.frozen)
        if towers.language:
            self.language_model = towers.language.adapted(self.objective.settings)
        self.has_head = architecture.vocabulary_size > 0
        self.objective.inputs = HeadInputs(
            self.pooled_size, *((text.width, text.logits) if text else ())
        )
        width = self.feature_size if self.objective.reads_map else self.pooled_size
        for name, head in self.objective.heads(width).items() if self.has_head else ():
            self.add_module(name, head)
        self.train()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # The objective's heads.

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.visual["cnn"])

    @property
    def frozen_text_tower(self) -> TextTower | None:
        """The published text tower, if it is frozen, so that its outputs can be cached."""
        return self.towers.text if self.architecture.model.contrastive.text_tower.frozen else None

    @property
    def stem(self) -> Stem | None:
        """The frozen blocks of a backbone that trains only its last ones, if it can be split."""
        tower, trained = self.towers.image, self.architecture.model.backbone.trained_blocks
        if not (tower and trained and Stem.suits(tower.model, trained)):
            return None
        return Stem(tower.model, trained, self.architecture.image_size)

    @property
    def has_frozen_pass(self) -> bool:
        """Whether most of the backbone's work on an image is the same at every step."""
        return self.architecture.model.backbone.frozen or self.stem is not None

    def configured_towers(self) -> list[tuple[nn.Module, TowerConfig]]:
        """The backbone and any published text tower, each with its settings."""
        model = self.architecture.model
        text = [(self.towers.text, model.contrastive.text_tower)] if self.towers.text else []
        return [(self.backbone, model.backbone), *text]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for tower, config in self.configured_towers():
            if config.frozen:
                tower.eval()  # Or its batch norm would keep drifting.
            elif config.is_partly_trained:
                keep_frozen_statistics(tower)
        return self

    def on_grid(self, feature_map: Tensor) -> Tensor:
        grid = self.architecture.model.head.grid
        is_finer = grid and grid < feature_map.shape[-1]
        return adaptive_avg_pool2d(feature_map, (grid, grid)) if grid and is_finer else feature_map

    def features(self, images: Tensor | Features | StemTokens) -> Features:
        """What the heads read. Cached features or tokens are given in place of their images."""
        if isinstance(images, Features):
            return images
        given = images.tokens if isinstance(images, StemTokens) else images
        is_inference = given.is_cuda and not torch.is_grad_enabled()
        with cuda_kernels() if is_inference else nullcontext():
            if isinstance(images, StemTokens):
                feature_map, pooled = self._after_stem(given)
            else:
                feature_map, pooled = self.backbone.extract_features(images)
        return Features(self.on_grid(feature_map), pooled)

    def _after_stem(self, tokens: Tensor) -> Features:
        trained = self.architecture.model.backbone.trained_blocks or 0
        tokens, pooled = after_stem(self.backbone.library_module, trained, tokens)
        side = math.isqrt(tokens.shape[1])
        return Features(tokens.unflatten(1, (side, side)).permute(0, 3, 1, 2), pooled.float())

    def forward(self, images: Tensor | Features | StemTokens, targets: Any) -> dict[str, Tensor]:
        return self.loss_sums(self.features(images), targets)

    def loss_sums(self, features: Features, targets: Any) -> dict[str, Tensor]:
        return self.objective.loss_sums(self, features, targets)

    def run_head(self, losses: Callable[..., dict[str, Tensor]], *inputs: Any) -> dict[str, Tensor]:
        """What `train.compile: all` compiles. The inputs must come in few shapes."""
        return losses(self, *inputs)

    def place(self, device: torch.device) -> Self:
        return place(self, device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Starting weights depend on the seed alone, and the caller's random state is untouched."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_network(architecture: Architecture, seed: int, towers: Towers = NO_TOWERS) -> Network:
    with seeded(seed):
        return Network(architecture, towers)
