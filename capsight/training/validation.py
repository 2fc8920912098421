"""Validation loss over every caption of every image, whatever the batch size."""

from collections import defaultdict

import torch
from torch import Tensor

from capsight.bundle import Bundle
from capsight.data.shards import Shards
from capsight.models.targets import caption_targets
from capsight.training.image_pass import ImagePass


class ValidationLoss:
    """Adds up sums and counts, and divides once."""

    def __init__(self, bundle: Bundle, shards: Shards) -> None:
        self._bundle, self._shards = bundle, shards
        self._sums: dict[str, float] = defaultdict(float)
        self._terms = 0

    def add(self, rows: range, feature_map: Tensor) -> None:
        network, tokenizer = self._bundle.network, self._bundle.tokenizer
        owners, captions = [], []
        for owner, row in enumerate(rows):
            for caption in self._shards.value(row, "captions"):
                owners.append(owner)
                captions.append(tokenizer.encode(caption, network.architecture.max_length))
        targets = caption_targets(captions).to(feature_map.device)
        for name, loss_sum in network.loss_sums(feature_map[owners], targets).items():
            self._sums[name] += loss_sum.item()
        self._terms += targets.terms

    def result(self) -> dict[str, float]:
        parts = {f"loss_{name}": total / self._terms for name, total in self._sums.items()}
        return {"loss": sum(parts.values()), **parts}


@torch.no_grad()
def validation_loss(bundle: Bundle, shards: Shards, image_pass: ImagePass) -> dict[str, float]:
    network, loss = bundle.network, ValidationLoss(bundle, shards)
    was_training = network.training
    network.eval()
    for rows, images in image_pass.batches(shards.image, len(shards)):
        loss.add(rows, network.backbone(images))
    network.train(was_training)
    return loss.result()
