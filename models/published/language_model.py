"""What a published language model offers, so that a network can hold it and a bundle store it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

from torch import nn

from capsight.models.published.sources import WeightsSource


class LanguageModel(nn.Module, ABC):
    """The decoder that comes with a published backbone.

    Its published weights never change, so all versions share them. Only LoRA is trained, and a
    bundle stores that with the heads.
    """

    @classmethod
    @abstractmethod
    def fetched(cls, backbone: WeightsSource, with_weights: bool = True) -> Self: ...

    @classmethod
    @abstractmethod
    def load(cls, folder: Path) -> Self: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the published weights, without LoRA."""

    @abstractmethod
    def untrained(self) -> Self: ...

    @abstractmethod
    def adapted(self, settings: Any) -> Self:
        """Freezes the published weights, and adds the LoRA that the objective's settings name."""
