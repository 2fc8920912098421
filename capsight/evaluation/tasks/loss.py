"""The training objective, over every caption of every image."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsight.config.sections.tasks import TaskConfig
from capsight.data.shards import Shards
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Evaluator, Metrics, Step, Task
from capsight.evaluation.features import feature_batches
from capsight.inference.bundle import Bundle
from capsight.inference.features import bytes_per_image, text_features
from capsight.models.backbones.base import Features
from capsight.models.family import Annotation, Annotations
from capsight.models.hardware import to_device


class Batch(NamedTuple):
    """Images that have been through the backbone."""

    images: Tensor
    """The pixels, or the pooled features where only those were cached."""
    features: Features


def row_annotations(bundle: Bundle, shards: Shards, row: int) -> list[Annotation]:
    captions, labels = (shards.value(row, column) for column in ("captions", "labels"))
    return bundle.family.annotations(captions, labels, row)


class Loss(Task[Any]):
    _needs_pixels = False

    def __init__(self, config: TaskConfig, context: EvalContext) -> None:
        self._data, self._context = TaskData(config, context), context
        self._config, self._part = config, self._data.scored

    def baseline(self, bundle: Bundle) -> Baseline:
        # Not this task itself, whose subclass would also decode.
        task = Loss(self._config, self._context)
        scores = Evaluator({"": task}).evaluate(bundle.as_untrained())[""]
        return Baseline("the same model, untrained", scores["loss"])

    def steps(self, model: Bundle) -> Iterator[Step[Any]]:
        device, part = self._context.hardware.device, self._part
        network, objective = model.network.place(device), model.network.objective
        texts = None
        if network.frozen_text_tower:
            captions = (part.shards.value(row, "captions") for row in self._context.rank_rows(part))
            texts = text_features(self._context.features, network, chain.from_iterable(captions))
        for rows, batch in self._batches(model):
            annotations = [row_annotations(model, part.shards, row) for row in rows]
            if texts:
                annotations = [
                    [one._replace(text_features=texts.of([one.text])[0]) for one in of_image]
                    for of_image in annotations
                ]
            targets = to_device(objective.targets(annotations), device)
            embeddings = objective.embeddings(network, batch.features, targets)
            sums = objective.separable_sums(network, batch.features, targets)
            output = (
                self._predict(model, batch, annotations),
                {k: values.cpu() for k, values in embeddings.items()},
            )
            yield Step(output, {name: total.item() for name, total in sums.items()}, targets.terms)

    def _batches(self, model: Bundle) -> Iterator[tuple[Sequence[int], Batch]]:
        context, network, part = self._context, model.network, self._part
        is_cached = network.has_frozen_pass and not self._needs_pixels
        if is_cached and context.features.has_room_for(len(part.rows) * bytes_per_image(network)):
            for rows, found in feature_batches(model, model.preprocessing, part, context, True):
                yield rows, Batch(found.pooled, to_device(found, context.hardware.device))
        else:
            for rows, images in context.batches(part, model.preprocessing):
                yield rows, Batch(images, network.features(images))

    def reduce(self, model: Bundle, outputs: list[Any], folder: Path | None) -> Metrics:
        predictions, embeddings = zip(*outputs, strict=True)
        # The whole split is one batch, so that no batch size can change the result.
        rows = {name: torch.cat([batch[name] for batch in embeddings]) for name in embeddings[0]}
        means = model.network.objective.batch_loss(rows)
        losses = {f"loss_{name}": mean.item() for name, mean in means.items()}
        return losses | self._score(model, predictions, folder)

    def _predict(self, model: Bundle, batch: Batch, annotations: Annotations) -> Any:
        """What a subclass makes of the same pass of the backbone."""

    def _score(self, model: Bundle, outputs: Sequence[Any], folder: Path | None) -> Metrics:
        return {}
