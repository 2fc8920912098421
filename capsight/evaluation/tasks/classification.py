"""A classifier's own head."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from capsight.evaluation.evaluator import Metrics
from capsight.evaluation.metrics.classes import Ids, best_five, class_metrics
from capsight.evaluation.tasks.loss import Loss
from capsight.inference.bundle import Bundle
from capsight.models.backbones.base import pool


class Classification(Loss):
    def unsuited(self, bundle: Bundle) -> str:
        if bundle.network.architecture.model.objective != "classification":
            return "it has no classifier of its own"
        is_alike = bundle.classes == tuple(self._part.shards.classes)
        return "" if is_alike else "it was trained on other classes"

    def _predict(
        self, model: Bundle, rows: Sequence[int], images: Tensor, feature_map: Tensor
    ) -> Ids:
        assert model.network.textual is not None
        return best_five(model.network.textual(pool(feature_map)))

    def reduce(self, model: Bundle, outputs: list[Ids], folder: Path | None) -> Metrics:
        labels = np.array(self._part.labels())[:, 0]
        return class_metrics(np.concatenate(outputs), labels, model.classes, folder)
