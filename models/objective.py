"""What every objective offers. Everything else asks it, and never compares its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from capsight.config.base import Section

if TYPE_CHECKING:
    from capsight.config.schema import TrainConfig
    from capsight.models.architecture import Architecture
    from capsight.models.backbones.base import Features
    from capsight.models.network import Network
    from capsight.models.published.text_tower import Logits

Ids = Sequence[int]


class Annotation(NamedTuple):
    """One caption of an image, or its labels."""

    tokens: Ids
    labels: Ids
    seed: Ids
    """For whatever the objective draws: `numpy.random.default_rng(seed)`."""
    text: str = ""
    """The caption as it was written, for an objective that `embeds_text`."""
    text_features: Tensor | None = None
    """What a frozen text tower makes of it, if that is cached."""


Annotations = Sequence[Sequence[Annotation]]
"""Those of each image of a batch."""


class HeadInputs(NamedTuple):
    """What a network has found out about its towers."""

    pooled_width: int
    text_width: int | None = None
    logits: Logits | None = None


class Objective(ABC):
    """It holds no weights, and is copied to the loader's workers."""

    Settings: ClassVar[type[Section]] = Section
    learns_from: ClassVar[tuple[str, ...]] = ("captions",)
    """Kinds of dataset: `captions`, `classes` or `objects`."""
    uses_labels: ClassVar[bool] = False
    """Its outputs are the data's classes, and it has no tokenizer."""
    has_text_head: ClassVar[bool] = False
    """Its head `textual` is a `TextHead`."""
    writes_captions: ClassVar[bool] = False
    classifies: ClassVar[bool] = False
    """Its head `textual` gives one class for each image's pooled features."""
    reads_map: ClassVar[bool] = True
    """Else pooled features alone: `heads` gets their width, and no map is cached."""
    embeds_text: ClassVar[bool] = False
    """It is a `Contrastive`, which puts images and texts in one space."""
    inputs: HeadInputs
    """Set before `heads` is called."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.settings: Any = self.Settings(**architecture.model.settings)

    @abstractmethod
    def heads(self, width: int) -> dict[str, nn.Module]:
        """For a backbone of that width. Each becomes an attribute of the network."""

    @abstractmethod
    def targets(self, annotations: Annotations) -> Any:
        """A named tuple of tensors and of `terms`, the number that the loss is a mean over."""

    def training_targets(
        self, config: TrainConfig, some_captions: Callable[[], Sequence[Ids]]
    ) -> Callable[[Annotations], Any]:
        """What makes the targets in training, if validation has others."""
        return self.targets

    @abstractmethod
    def loss_sums(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        """Sums, to be divided by `targets.terms`: any split of a batch gives the same loss."""

    def describe(
        self,
        network: Network,
        features: Features,
        annotations: Annotations,
        as_text: Callable[[Ids], str],
    ) -> list[str]:
        """What a model that writes no captions predicts for each image, for the samples page."""
        return [""] * len(annotations)

    def smoothing(self, network: Network) -> float:
        return self.architecture.model.label_smoothing if network.training else 0.0


class WholeBatchObjective(Objective):
    """Its loss compares the samples of a whole batch, as a contrastive one does."""

    @abstractmethod
    def embeddings(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        """Rows that depend on one image each. Any learnt temperature is multiplied in here."""

    @abstractmethod
    def batch_loss(self, embeddings: dict[str, Tensor]) -> dict[str, Tensor]:
        """Means, from the rows of all micro-batches and ranks. It uses no weights."""

    def separable_sums(
        self, network: Network, features: Features, targets: Any
    ) -> dict[str, Tensor]:
        """Any further losses, which compare nothing across the batch; as `loss_sums` gives them."""
        return {}

    def loss_sums(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        if isinstance(targets, CachedGradients):
            rows = self.embeddings(network, features, targets.targets)
            slope = sum((rows[name] * own).sum() for name, own in targets.gradients.items())
            sums = {name: loss * targets.terms for name, loss in targets.losses.items()}
            # Its value is the whole batch's, and its gradient is this micro-batch's part.
            sums[next(iter(sums))] += slope - torch.as_tensor(slope).detach()
            return sums | self.separable_sums(network, features, targets.targets)
        losses = self.batch_loss(self.embeddings(network, features, targets))
        sums = {name: loss * targets.terms for name, loss in losses.items()}
        return sums | self.separable_sums(network, features, targets)


class CachedGradients(NamedTuple):
    """A micro-batch's targets, with the whole batch's loss and its gradient by these rows."""

    targets: Any
    terms: int
    losses: dict[str, Tensor]
    gradients: dict[str, Tensor]


def joined(sequences: Iterable[Ids]) -> Tensor:
    return torch.tensor([item for sequence in sequences for item in sequence], dtype=torch.long)
