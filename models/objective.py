"""What every training objective offers. Other modules call it, and never test its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from capsight.config.base import Section
from capsight.config.preset_files import PRESETS_FOR
from capsight.config.sections.data import DataConfig
from capsight.config.sections.model import ModelConfig
from capsight.config.sections.towers import FULLY_TRAINED, TextTowerConfig
from capsight.errors import CapsightError
from capsight.models.family import Annotations, Family

if TYPE_CHECKING:
    from capsight.config.schema import TrainConfig
    from capsight.models.architecture import Architecture
    from capsight.models.backbones.base import Features
    from capsight.models.network import Network
    from capsight.models.published.language_model import LanguageModel
    from capsight.models.published.text_tower import Logits

Ids = Sequence[int]


class HeadInputs(NamedTuple):
    """Tower output sizes, needed to build the heads."""

    pooled_width: int
    text_width: int | None = None
    logits: Logits | None = None


class TrainingLabels(NamedTuple):
    classes: Sequence[str]
    labels: Iterable[Ids]
    """Each training image's. They are read only if this is iterated."""


class Objective(ABC):
    """A training objective: builds targets and computes the loss.

    It has no weights, so loader workers can copy it.
    """

    Settings: ClassVar[type[Section]] = Section
    family: ClassVar[type[Family]] = Family
    """The methods of a model that this objective trained."""
    learns_from: ClassVar[tuple[str, ...]] = ("captions",)
    """The kinds of dataset that it takes: `captions`, `classes` or `objects`."""
    uses_labels: ClassVar[bool] = False
    """Whether its outputs are the data's classes. If so, it has no tokenizer."""
    reads_map: ClassVar[bool] = True
    """Whether the heads read the feature map. If false, they read pooled features."""
    train_options: ClassVar[tuple[str, ...]] = ()
    """The keys of `config.schema.OBJECTIVE_OPTIONS` that it understands."""
    fixed_settings: ClassVar[tuple[str, ...]] = ()
    """Keys of `model` that change what the head's weights mean, but not their shapes."""
    original_head: ClassVar[Literal["transformer", "none"] | None] = None
    """What the original VirTex calls its textual head, if that code has this objective."""
    adapts: ClassVar[Mapping[str, str]] = {}
    """The preset that opens a whole published model for `hf:`, by transformers' `model_type`."""
    language_model: ClassVar[type[LanguageModel] | None] = None
    """The published decoder that it trains, which becomes the network's `language_model`."""

    inputs: HeadInputs
    """The towers' output sizes. The network sets them before it calls `heads`."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.settings: Any = self.Settings(**architecture.model.settings)

    @classmethod
    def needs_vocabulary(cls, model: ModelConfig) -> bool:
        """Whether a vocabulary must be learned, and the captions tokenized with it."""
        return not cls.uses_labels

    @classmethod
    def output_size(cls, model: ModelConfig, pieces: int, classes: int) -> int:
        """The value of `Architecture.vocabulary_size`."""
        return classes if cls.uses_labels else pieces if cls.needs_vocabulary(model) else 1

    @classmethod
    def text_tower(cls, model: ModelConfig) -> TextTowerConfig | None:
        """The settings of its published text tower, if it has one."""
        return None

    @classmethod
    def check_data(cls, name: str, data: DataConfig, kind: str | None) -> None:
        """Refuses data that it cannot learn from. `kind` is the source's, if that is known."""
        if cls.uses_labels and "captions" in cls.learns_from and not data.labels:
            raise CapsightError(f"model.objective {name} needs labels. Set data.labels to true.")
        if kind and kind not in cls.learns_from:
            raise CapsightError(
                f"{data.path} holds {kind}, which model.objective {name} cannot learn from. "
                f"Give other data, or start from a preset such as {PRESETS_FOR[kind][-1]}."
            )

    def as_published(self) -> tuple[ModelConfig, int]:
        """The model and output size of the download that this one is adapted from."""
        backbone = self.architecture.model.backbone
        # A frozen one stays so, and then shares its precision and its cached features.
        changes = FULLY_TRAINED | {"frozen": backbone.frozen}
        return ModelConfig(backbone=backbone.model_copy(update=changes)), 0

    def start_heads(self, network: Network, data: TrainingLabels, base: Path) -> None:  # noqa: B027
        """Sets the heads from the training data, before any step. Folders start from `base`."""

    def copy_started_heads(self, network: Network, trained: Network) -> None:  # noqa: B027
        """Gives a network of `as_published` what `start_heads` gave the trained one."""

    def published_modules(self) -> tuple[str, ...]:
        """The modules that begin as they were published, and not with random weights."""
        return ("visual", "text_tower", "language_model")

    @abstractmethod
    def heads(self, width: int) -> dict[str, nn.Module]:
        """The heads for a backbone of that width. Each becomes an attribute of the network."""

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

    def embeddings(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        """Rows for `batch_loss`. Only a `WholeBatchObjective` has any."""
        return {}

    def batch_loss(self, embeddings: dict[str, Tensor]) -> dict[str, Tensor]:
        return {}

    def separable_sums(
        self, network: Network, features: Features, targets: Any
    ) -> dict[str, Tensor]:
        """The part of `loss_sums` that compares nothing across the batch."""
        return self.loss_sums(network, features, targets)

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
    """An objective whose loss compares the samples of a whole batch, as a contrastive one does."""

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
            surrogate_loss = sum(
                (rows[name] * gradient).sum() for name, gradient in targets.gradients.items()
            )
            sums = {name: loss * targets.terms for name, loss in targets.losses.items()}
            # The sum keeps the whole batch's value, and gets this micro-batch's gradient.
            sums[next(iter(sums))] += surrogate_loss - torch.as_tensor(surrogate_loss).detach()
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
