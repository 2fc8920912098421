"""The training objective, over every caption of every image."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from capsight.config.sections.tasks import TaskConfig
from capsight.data.shards import Shards
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Metrics, Step, Task
from capsight.inference.bundle import Bundle
from capsight.inference.model import Batch
from capsight.models.hardware import to_device
from capsight.models.objectives.base import Annotation, Annotations, WholeBatchObjective


def annotations(bundle: Bundle, shards: Shards, row: int) -> list[Annotation]:
    """All that an image is scored on. Masks are fixed, so that any two runs can be compared."""
    architecture = bundle.network.architecture
    if bundle.network.objective.uses_labels:
        return [Annotation([], shards.value(row, "labels"), (row,))]
    tokenizer = bundle.require_tokenizer()
    return [
        Annotation(tokenizer.encode(caption, architecture.max_length), [], (row, number))
        for number, caption in enumerate(shards.value(row, "captions"))
    ]


class Loss(Task[Any]):
    def __init__(self, config: TaskConfig, context: EvalContext) -> None:
        self._data, self._context = TaskData(config, context), context
        self._part = self._data.scored

    def steps(self, model: Bundle) -> Iterator[Step[Any]]:
        device, part = self._context.hardware.device, self._part
        network, objective = model.network.place(device), model.network.objective
        for rows, images in self._context.batches(part, model.preprocessing):
            batch = Batch(images, network.backbone.extract_features(images))
            notes = [annotations(model, part.shards, row) for row in rows]
            targets, output = (
                to_device(objective.targets(notes), device),
                self._predict(model, batch, notes),
            )
            if isinstance(objective, WholeBatchObjective):
                embeddings = objective.embeddings(network, batch.features, targets)
                yield Step((output, {name: own.cpu() for name, own in embeddings.items()}))
            else:
                sums = {
                    k: own.item() for k, own in network.loss_sums(batch.features, targets).items()
                }
                yield Step((output, {}), sums, targets.terms)

    def reduce(self, model: Bundle, outputs: list[Any], folder: Path | None) -> Metrics:
        predictions, embeddings = zip(*outputs, strict=True)
        losses, objective = Metrics(), model.network.objective
        if isinstance(objective, WholeBatchObjective):
            # The whole split is one batch, so that no batch size can change the result.
            rows = {name: torch.cat([own[name] for own in embeddings]) for name in embeddings[0]}
            losses = {
                f"loss_{name}": own.item() for name, own in objective.batch_loss(rows).items()
            }
            losses = {"loss": sum(losses.values()), **losses}
        return losses | self._score(model, predictions, folder)

    def _predict(self, model: Bundle, batch: Batch, notes: Annotations) -> Any:
        """What a subclass makes of the same pass of the backbone."""

    def _score(self, model: Bundle, outputs: Sequence[Any], folder: Path | None) -> Metrics:
        return {}
