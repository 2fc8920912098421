"""A linear head on pooled features, which predicts a class, several labels, or caption tokens."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from capsight.config.tokens import SPECIAL_PIECES
from capsight.models.backbones.base import Features
from capsight.models.classifier.family import Classifier, LinearHead
from capsight.models.family import Annotations
from capsight.models.network import Network
from capsight.models.objective import Ids, Objective, joined

_LABELS_SHOWN = 3


class ClassTargets(NamedTuple):
    labels: Tensor
    images: Tensor
    """The image that each label belongs to."""
    weights: Tensor
    terms: int


class _PooledClassification(Objective):
    reads_map = False
    first_scored: ClassVar[int] = 0

    def heads(self, width: int) -> dict[str, nn.Module]:
        config, outputs = self.architecture.model.classifier, self.architecture.vocabulary_size
        return {"textual": LinearHead(config, width, outputs)}

    def targets(self, annotations: Annotations) -> ClassTargets:
        """An annotation's loss is the mean over its distinct labels; one with none is left out."""
        images = [image for image, captions in enumerate(annotations) for _ in captions]
        given = (
            n.labels if self.uses_labels else n.tokens for of_image in annotations for n in of_image
        )
        distinct = [
            sorted({label for label in labels if label >= self.first_scored}) for labels in given
        ]
        return ClassTargets(
            labels=joined(distinct),
            images=joined(
                [image] * len(labels) for image, labels in zip(images, distinct, strict=True)
            ),
            weights=torch.tensor([1 / len(labels) for labels in distinct for _ in labels]),
            terms=sum(map(bool, distinct)),
        )

    def loss_sums(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        logits = network.textual(features.pooled)[targets.images]
        smoothing = self.smoothing(network)
        each = cross_entropy(logits, targets.labels, reduction="none", label_smoothing=smoothing)
        return {"classification": (each * targets.weights).sum()}

    def describe(
        self,
        network: Network,
        features: Features,
        annotations: Annotations,
        as_text: Callable[[Ids], str],
    ) -> list[str]:
        logits = network.textual(features.pooled)
        likeliest = logits.topk(min(_LABELS_SHOWN, logits.shape[1])).indices.tolist()
        return [", ".join(as_text([label]).strip() for label in labels) for labels in likeliest]


class Classification(_PooledClassification):
    learns_from = ("classes",)
    family = Classifier
    uses_labels = True


class MultilabelClassification(_PooledClassification):
    learns_from = ("captions", "objects")
    uses_labels = True
    original_head = "none"
    first_scored = 1  # Class 0 is the background.


class TokenClassification(_PooledClassification):
    original_head = "none"
    first_scored = len(SPECIAL_PIECES)
