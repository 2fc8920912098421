"""Classifying by the classes' names alone, with no labelled image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from capsight.config.sections.tasks import ZeroShotTask
from capsight.errors import CapsightError, printable, suggestion
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Metrics, Step, Task
from capsight.evaluation.features import embedding_batches
from capsight.evaluation.metrics.classes import best_five, class_metrics, commonest_class
from capsight.inference.bundle import Bundle
from capsight.inference.texts import class_embeddings, cut_texts, prompts, text_embeddings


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
        return bundle.family.lacks("encode_text")

    def baseline(self, bundle: Bundle) -> Baseline:
        return commonest_class(self._part.labels())

    def steps(self, model: Bundle) -> Iterator[Step[Tensor]]:
        return map(Step, embedding_batches(model, self._part, self._context))

    def reduce(self, model: Bundle, outputs: list[Tensor], folder: Path | None) -> Metrics:
        texts = prompts(self._names, self._templates)
        if folder and (warning := cut_texts(model, texts, "prompts")):
            self._context.report(f"warning: {warning}")
        classes = class_embeddings(
            text_embeddings(model, texts, self._context.features), len(self._names)
        )
        guesses = np.concatenate([best_five(images @ classes.T) for images in outputs])
        labels = np.array(self._part.labels())[:, 0]
        return class_metrics(guesses, labels, self._part.shards.classes, folder)
