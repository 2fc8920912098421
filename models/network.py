"""A backbone and its objective's heads, under the parameter names of the original VirTex."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn

from capsight.errors import CapsightError
from capsight.models.architecture import Architecture
from capsight.models.backbones.base import Backbone, Features
from capsight.models.backbones.catalog import build_backbone
from capsight.models.hardware import place
from capsight.models.objectives.base import Objective
from capsight.models.text.heads import TextHead
from capsight.plugins import OBJECTIVES


class Network(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, config = architecture, architecture.model
        self.objective: Objective = OBJECTIVES.load(config.objective)(architecture)
        backbone = build_backbone(config.backbone, architecture.image_size)
        self.feature_size = backbone.measure_width(architecture.image_size)
        self.visual = nn.ModuleDict({"cnn": backbone.requires_grad_(not config.backbone.frozen)})
        self.has_head = architecture.vocabulary_size > 0
        for name, head in self.objective.heads(self.feature_size).items() if self.has_head else ():
            self.add_module(name, head)
        self.train()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # The objective's heads.

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.visual["cnn"])

    @property
    def captioner(self) -> TextHead:
        if self.has_head and self.objective.writes_captions:
            return self.textual
        objective = self.architecture.model.objective
        kind = f"trained by {objective}" if self.has_head else "a backbone alone"
        raise CapsightError(f"This model is {kind}, so it writes no captions. It can embed images.")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.architecture.model.backbone.frozen:
            self.backbone.eval()  # Or its batch norm would keep drifting.
        return self

    def forward(self, images: Tensor, targets: Any) -> dict[str, Tensor]:
        return self.loss_sums(self.backbone.extract_features(images), targets)

    def loss_sums(self, features: Features, targets: Any) -> dict[str, Tensor]:
        return self.objective.loss_sums(self, features, targets)

    def place(self, device: torch.device) -> Self:
        return place(self, device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Starting weights depend on the seed alone, and the caller's random state is untouched."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_network(architecture: Architecture, seed: int) -> Network:
    with seeded(seed):
        return Network(architecture)
