"""Golden outputs: what a bundle gives for a fixed image, stored to detect a changed model."""

import numpy as np
import torch
from PIL import Image

from capsight.config.tokens import END, SPECIAL_PIECES, START
from capsight.inference.bundle import Bundle
from capsight.inference.model import encode_images
from capsight.models.objective import Annotation, WholeBatchObjective

_SUMS = 8
# Other processors round otherwise.
_TOLERANCE = 1e-3


@torch.no_grad()
def golden_outputs(bundle: Bundle) -> list[float]:
    """Registered versions store these, so what they are must never change."""
    y, x, channel = np.indices((96, 128, 3))
    picture = Image.fromarray(((x * (channel + 2) + y * y // (channel + 5)) % 256).astype(np.uint8))
    network = bundle.network.place(torch.device("cpu")).eval()
    (batch,) = encode_images(bundle, picture, 1, torch.device("cpu"))
    numbers = [part.abs().mean() for part in batch.features.pooled[0].chunk(_SUMS)]
    if network.has_head:
        note = Annotation([START, len(SPECIAL_PIECES), END], [1], (0,), "a photo")
        targets = (objective := network.objective).targets([[note]])
        if isinstance(objective, WholeBatchObjective):
            # The loss of a batch of one would say nothing about the head.
            rows = objective.embeddings(network, batch.features, targets).values()
            numbers += [number for own in rows for number in own.flatten()[:_SUMS]]
            numbers += objective.separable_sums(network, batch.features, targets).values()
        else:
            numbers += network.loss_sums(batch.features, targets).values()
    return [number.item() for number in numbers]


def agrees(found: list[float], recorded: list[float]) -> bool:
    return len(found) == len(recorded) and np.allclose(found, recorded, _TOLERANCE, 1e-6)
