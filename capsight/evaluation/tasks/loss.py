"""The training objective, over every caption of every image."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from capsight.data.shards import Shards
from capsight.evaluation.context import EvalContext, Part
from capsight.evaluation.evaluator import Step, Task
from capsight.inference.bundle import Bundle
from capsight.models.targets import Annotation, make_targets


def annotations(bundle: Bundle, shards: Shards, row: int) -> list[Annotation]:
    """All that an image is scored on. Masks are fixed, so that any two runs can be compared."""
    architecture = bundle.network.architecture
    if architecture.model.uses_labels:
        return [Annotation([], shards.value(row, "labels"), (row,))]
    tokenizer = bundle.require_tokenizer()
    return [
        Annotation(tokenizer.encode(caption, architecture.max_length), [], (row, number))
        for number, caption in enumerate(shards.value(row, "captions"))
    ]


class Loss(Task[Any]):
    def __init__(self, part: Part, context: EvalContext) -> None:
        self._part, self._context = part, context

    def steps(self, model: Bundle) -> Iterator[Step[Any]]:
        network, part = model.network.place(self._context.hardware.device), self._part
        image_pass = self._context.image_pass(model.preprocessing)
        for rows, images in image_pass.batches(part.shards.image, part.rows, part.split):
            feature_map = network.backbone(images)
            notes = [annotations(model, part.shards, row) for row in rows]
            targets = make_targets(network.architecture, [note for own in notes for note in own])
            if targets.layout:
                seen, targets = feature_map, targets.sharing_images(list(map(len, notes)))
            else:
                seen = feature_map[[owner for owner, own in enumerate(notes) for _ in own]]
            sums = network.loss_sums(seen, targets.to(feature_map.device))
            output = self._predict(model, rows, images, feature_map)
            yield Step(output, {name: value.item() for name, value in sums.items()}, targets.terms)

    def _predict(
        self, model: Bundle, rows: Sequence[int], images: Tensor, feature_map: Tensor
    ) -> Any:
        """What a subclass makes of the same pass of the backbone."""
        return None
