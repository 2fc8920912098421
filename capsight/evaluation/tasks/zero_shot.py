"""Classifying by the classes' names alone, with no labelled image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from capsight.config.sections.tasks import ZeroShotTask
from capsight.errors import CapsightError, printable, suggestion
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Metrics, Step, Task
from capsight.evaluation.features import feature_batches
from capsight.evaluation.metrics.classes import best_five, class_metrics, commonest_class
from capsight.inference.bundle import Bundle
from capsight.inference.joint_space import class_embeddings, cut_texts, image_embeddings, prompts


class ZeroShot(Task[Tensor]):
    def __init__(self, config: ZeroShotTask, context: EvalContext) -> None:
        self._part, self._context = TaskData(config, context).require("classes").scored, context
        classes, self._templates = self._part.shards.classes, config.templates
        for name in (name for name in config.class_names if name not in classes):
            hint = suggestion(name, classes)
            raise CapsightError(
                f"class_names: {config.data} has no class {printable(name)}. {hint}"
            )
        self._names = [config.class_names.get(name, name) for name in classes]

    def unsuited(self, bundle: Bundle) -> str:
        return "" if bundle.network.embeds_text else "it embeds no text"

    def baseline(self, bundle: Bundle) -> Baseline:
        return commonest_class(self._part.labels())

    def steps(self, model: Bundle) -> Iterator[Step[Tensor]]:
        for _, found in feature_batches(model, model.preprocessing, self._part, self._context):
            yield Step(image_embeddings(model, found.pooled))

    def reduce(self, model: Bundle, outputs: list[Tensor], folder: Path | None) -> Metrics:
        if folder and (
            warning := cut_texts(model, prompts(self._names, self._templates), "prompts")
        ):
            self._context.report(f"warning: {warning}")
        classes = class_embeddings(model, self._names, self._templates, self._context.features)
        guesses = np.concatenate([best_five(images @ classes.T) for images in outputs])
        labels = np.array(self._part.labels())[:, 0]
        return class_metrics(guesses, labels, self._part.shards.classes, folder)
