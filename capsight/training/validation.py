"""Validation loss over every caption of every image, whatever the batch size."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from capsight.bundle import Bundle
from capsight.data.shards import Shards
from capsight.models.targets import Annotation, make_targets
from capsight.training.image_pass import ImagePass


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


class ValidationLoss:
    """Adds up sums and counts, and divides once."""

    def __init__(self, bundle: Bundle, shards: Shards) -> None:
        self._bundle, self._shards = bundle, shards
        self._sums: dict[str, float] = defaultdict(float)
        self._terms = 0

    def add(self, rows: Sequence[int], feature_map: Tensor) -> None:
        network = self._bundle.network
        notes = [annotations(self._bundle, self._shards, row) for row in rows]
        owners = [owner for owner, own in enumerate(notes) for _ in own]
        targets = make_targets(network.architecture, [note for own in notes for note in own])
        targets = targets.to(feature_map.device)
        for name, loss_sum in network.loss_sums(feature_map[owners], targets).items():
            self._sums[name] += loss_sum.item()
        self._terms += targets.terms

    def result(self) -> dict[str, float]:
        parts = {f"loss_{name}": total / max(1, self._terms) for name, total in self._sums.items()}
        return {"loss": sum(parts.values()), **parts}


@torch.no_grad()
def validation_loss(bundle: Bundle, shards: Shards, image_pass: ImagePass) -> dict[str, float]:
    network, loss = bundle.network, ValidationLoss(bundle, shards)
    was_training = network.training
    network.eval()
    for rows, images in image_pass.batches(shards.image, range(len(shards))):
        loss.add(rows, network.backbone(images))
    network.train(was_training)
    return loss.result()
