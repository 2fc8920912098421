"""A classifier's own head."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from capsight.config.sections.tasks import TaskConfig
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Baseline, Metrics
from capsight.evaluation.metrics.classes import Ids, best_five, class_metrics, commonest_class
from capsight.evaluation.tasks.loss import Batch, Loss
from capsight.inference.bundle import Bundle
from capsight.models.family import Annotations


class Accuracy(Loss):
    def __init__(self, config: TaskConfig, context: EvalContext) -> None:
        super().__init__(config, context)
        self._data.require("classes")

    def unsuited(self, bundle: Bundle) -> str:
        is_alike = bundle.classes == tuple(self._part.shards.classes)
        return bundle.family.lacks("classify") or (
            "" if is_alike else "it was trained on other classes"
        )

    def baseline(self, bundle: Bundle) -> Baseline:
        return commonest_class(self._part.labels())

    def _predict(self, model: Bundle, batch: Batch, annotations: Annotations) -> Ids:
        return best_five(model.family.classify(batch.features.pooled))

    def _score(self, model: Bundle, outputs: Sequence[Ids], folder: Path | None) -> Metrics:
        labels = np.array(self._part.labels())[:, 0]
        return class_metrics(np.concatenate(outputs), labels, model.classes, folder)
