"""The training objective, over every caption of every image."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from capsight.config.sections.tasks import TaskConfig
from capsight.data.shards import Shards
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Evaluator, Metrics, Step, Task
from capsight.evaluation.features import feature_batches
from capsight.inference.bundle import Bundle
from capsight.inference.features import bytes_per_image, text_features
from capsight.inference.model import Batch
from capsight.models.hardware import to_device
from capsight.models.objective import Annotation, Annotations, WholeBatchObjective


def annotations(bundle: Bundle, shards: Shards, row: int) -> list[Annotation]:
    """All that an image is scored on. Masks are fixed, so that any two runs can be compared."""
    architecture = bundle.network.architecture
    if bundle.network.objective.uses_labels:
        return [Annotation([], shards.value(row, "labels"), (row,))]
    tokenizer = bundle.require_tokenizer()
    return [
        Annotation(tokenizer.encode(caption, architecture.max_length), [], (row, number), caption)
        for number, caption in enumerate(shards.value(row, "captions"))
    ]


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
        if (
            tower := network.towers.text
        ) and network.architecture.model.contrastive.text_tower.frozen:
            captions = (part.shards.value(row, "captions") for row in self._context.rank_rows(part))
            texts = text_features(self._context.features, tower, chain.from_iterable(captions))
        for rows, batch in self._batches(model):
            notes = [annotations(model, part.shards, row) for row in rows]
            if texts:
                notes = [
                    [n._replace(text_features=texts.of([n.text])[0]) for n in own] for own in notes
                ]
            targets, embeddings = to_device(objective.targets(notes), device), {}
            if isinstance(objective, WholeBatchObjective):
                embeddings = objective.embeddings(network, batch.features, targets)
                sums = objective.separable_sums(network, batch.features, targets)
            else:
                sums = network.loss_sums(batch.features, targets)
            output = (
                self._predict(model, batch, notes),
                {k: own.cpu() for k, own in embeddings.items()},
            )
            yield Step(output, {name: own.item() for name, own in sums.items()}, targets.terms)

    def _batches(self, model: Bundle) -> Iterator[tuple[Sequence[int], Batch]]:
        context, network, part = self._context, model.network, self._part
        is_cached = network.architecture.model.backbone.frozen and not self._needs_pixels
        if is_cached and context.features.has_room_for(len(part.rows) * bytes_per_image(network)):
            view, with_maps = model.preprocessing, network.objective.reads_map
            for rows, found in feature_batches(model, view, part, context, with_maps):
                yield rows, Batch(found.pooled, to_device(found, context.hardware.device))
        else:
            for rows, images in context.batches(part, model.preprocessing):
                yield rows, Batch(images, network.features(images))

    def reduce(self, model: Bundle, outputs: list[Any], folder: Path | None) -> Metrics:
        predictions, embeddings = zip(*outputs, strict=True)
        losses, objective = Metrics(), model.network.objective
        if isinstance(objective, WholeBatchObjective):
            # The whole split is one batch, so that no batch size can change the result.
            rows = {name: torch.cat([own[name] for own in embeddings]) for name in embeddings[0]}
            losses = {
                f"loss_{name}": own.item() for name, own in objective.batch_loss(rows).items()
            }

        return losses | self._score(model, predictions, folder)

    def _predict(self, model: Bundle, batch: Batch, notes: Annotations) -> Any:
        """What a subclass makes of the same pass of the backbone."""

    def _score(self, model: Bundle, outputs: Sequence[Any], folder: Path | None) -> Metrics:
        return {}
