"""Labels in one or several columns, learnt from the text embeddings of their names onwards."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from capsight.config.sections.data import DataConfig
from capsight.config.sections.model import ModelConfig
from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.errors import CapsightError
from capsight.models.backbones.base import Features
from capsight.models.family import Annotations
from capsight.models.network import Network
from capsight.models.objective import Ids, Objective, TrainingLabels
from capsight.models.published.sources import BACKBONE, WeightsSource
from capsight.models.published.text_tower import TextTower, is_pair
from capsight.models.tagger.family import Tagger
from capsight.models.tagger.head import NO_CLASS, TaggerHead
from capsight.models.tagging import multi_hot
from capsight.utils.batching import batched

_NAMES_AT_A_TIME = 32
_MULTI_LABEL = 0.05
"""Below this share of images with several labels in a column, those are taken for mistakes."""


class TagTargets(NamedTuple):
    has: Tensor
    terms: int


class Tagging(Objective):
    family = Tagger
    learns_from = ("classes", "objects")
    uses_labels = True
    reads_map = False

    @classmethod
    def check_data(cls, name: str, data: DataConfig, kind: str | None) -> None:
        if kind == "captions":
            raise CapsightError(
                f"{data.path} is read as captions, but {name} learns labels. Name their columns "
                "with --label-column, or in data.label_column."
            )

    def heads(self, width: int) -> dict[str, nn.Module]:
        shape = self.architecture
        return {"tagger": TaggerHead(width, shape.vocabulary_size, shape.model.classifier.dropout)}

    @torch.no_grad()
    def start_heads(self, network: Network, data: TrainingLabels, base: Path) -> None:
        head, labels = network.tagger, list(data.labels)
        columns = _columns(data.classes, labels)
        several = Counter(
            column
            for of_image in labels
            for column, count in Counter(columns[n] for n in of_image).items()
            if count > 1
        )
        # With a background and one column, images have any number of labels, or none.
        is_tags = NO_CLASS in columns and max(columns) == 0
        head.columns.copy_(torch.tensor(columns))
        is_exclusive = [not is_tags and several[c] <= _MULTI_LABEL * len(labels) for c in columns]
        head.is_exclusive.copy_(torch.tensor(is_exclusive))
        source = WeightsSource(BACKBONE, self.architecture.model.backbone, base)
        if not (self.architecture.model.backbone.pretrained and is_pair(source)):
            return
        tower = TextTower.partner(source).eval()
        names = (name.partition("=")[2] if max(columns) else name for name in data.classes)
        prompts = (DEFAULT_TEMPLATE.format(name.replace("_", " ")) for name in names)
        texts = normalize(torch.cat(list(map(tower, batched(prompts, _NAMES_AT_A_TIME)))))
        log_scale, bias = tower.logits or (0.0, None)
        # CLIP's cosines mean something only beside one another, so they start no single tag.
        is_started = head.is_exclusive | (bias is not None)
        head.name_weights.copy_(texts * torch.tensor(log_scale).exp() * is_started[:, None])
        head.name_biases.fill_(bias or 0)

    def as_published(self) -> tuple[ModelConfig, int]:
        """The download classifies by the names alone."""
        model = (
            super()
            .as_published()[0]
            .model_copy(update={"objective": self.architecture.model.objective})
        )
        return model, self.architecture.vocabulary_size

    def copy_started_heads(self, network: Network, trained: Network) -> None:
        for name in ("name_weights", "name_biases", "columns", "is_exclusive"):
            network.tagger.get_buffer(name).copy_(trained.tagger.get_buffer(name))

    def targets(self, annotations: Annotations) -> TagTargets:
        labels = (of_image[0].labels for of_image in annotations)
        return TagTargets(multi_hot(labels, self.architecture.vocabulary_size), len(annotations))

    def loss_sums(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        logits = network.tagger(features.pooled)
        return {"tags": network.tagger.losses(logits, targets.has).sum()}


def _columns(classes: Sequence[str], labels: Sequence[Ids]) -> list[int]:
    """Classes from several label columns are named `COLUMN=VALUE`."""
    has_background = classes[0] == "background" and not any(0 in of_image for of_image in labels)
    names = classes[has_background:]
    have_prefixes = has_background and all("=" in name for name in names)
    prefixes = [name.partition("=")[0] * have_prefixes for name in names]
    numbers = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
    return [NO_CLASS] * has_background + [numbers[prefix] for prefix in prefixes]
