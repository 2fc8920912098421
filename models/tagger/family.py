"""The methods of a tagger."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from capsight.config.sections.tasks import DecodingConfig
from capsight.models.backbones.base import Features
from capsight.models.family import Annotations, Family
from capsight.models.tagger.head import NO_CLASS, TaggerHead
from capsight.models.tagging import SURE_FROM, multi_hot

UNSURE = "unsure"
_TEMPERATURES = torch.logspace(-1, 1, 81)
_IMAGES_OF_THE_PRIOR = 5
"""A validation split without an error would otherwise ask for a temperature of zero."""


class Tagger(Family):
    def tag_head(self) -> TaggerHead:
        return self.network.tagger

    def classify(self, pooled: Tensor) -> Tensor:
        return self.tag_head()(pooled)

    def label_columns(self, pooled: Tensor) -> dict[str, Any]:
        """`label` joins the answers by `|`, as a cell of labels does. `score` is the least sure."""
        head = self.tag_head()
        probabilities = head.probabilities(pooled).cpu()
        columns = [(classes.tolist(), is_exclusive) for classes, is_exclusive in head.by_column()]
        known = (head.columns != NO_CLASS).nonzero()[:, 0].tolist()
        found: dict[str, Any] = {"label": [], "score": [], "scores": []}
        for row in probabilities.tolist():
            answers = [self._answer(row, *column, len(columns) > 1) for column in columns]
            found["label"].append("|".join(name for names, _ in answers for name in names))
            found["score"].append(min(score for _, score in answers))
            found["scores"].append({self.classes[number]: row[number] for number in known})
        return found

    def describe(
        self, features: Features, images: Tensor, annotations: Annotations, decoding: DecodingConfig
    ) -> list[str]:
        return self.label_columns(features.pooled)["label"]

    def _answer(
        self, row: list[float], classes: list[int], is_exclusive: bool, has_prefix: bool
    ) -> tuple[list[str], float]:
        if not is_exclusive:
            score = min(max(row[number], 1 - row[number]) for number in classes)
            return [self.classes[number] for number in classes if row[number] >= 0.5], score
        best = max(classes, key=row.__getitem__)
        unsure = "".join(self.classes[best].partition("=")[:2]) * has_prefix + UNSURE
        return [self.classes[best] if row[best] >= SURE_FROM else unsure], row[best]

    @torch.no_grad()
    def calibrate(self, validation: Callable[[], tuple[Tensor, Sequence[Sequence[int]]]]) -> None:
        """Temperature scaling (Guo et al., 2017), for each column."""
        pooled, labels = validation()
        head = self.tag_head().eval()
        head.temperatures.fill_(1)
        logits, has = head(pooled), multi_hot(labels, len(self.classes)).to(pooled.device)
        each = torch.stack([head.losses(logits / t, has) for t in _TEMPERATURES.tolist()])
        for classes, _ in head.by_column():
            losses = each[:, classes].sum(1).cpu() + _IMAGES_OF_THE_PRIOR * _TEMPERATURES.log() ** 2
            head.temperatures[classes] = _TEMPERATURES[losses.argmin()].item()
