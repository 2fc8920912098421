"""Golden outputs: what a bundle gives for a fixed image, stored to detect a changed model."""

import numpy as np
import torch
from PIL import Image

from capsight.config.tokens import END, SPECIAL_PIECES, START
from capsight.data.transforms.preprocessing import stack_pixels
from capsight.inference.bundle import Bundle
from capsight.models.family import Annotation

_SUMS = 8
# Other processors round otherwise.
_TOLERANCE = 1e-3


@torch.no_grad()
def golden_outputs(bundle: Bundle) -> list[float]:
    """Registered versions store these, so what they are must never change."""
    y, x, channel = np.indices((96, 128, 3))
    picture = Image.fromarray(((x * (channel + 2) + y * y // (channel + 5)) % 256).astype(np.uint8))
    network = bundle.network.place(cpu := torch.device("cpu")).eval()
    view = bundle.preprocessing
    features = network.features(view.normalize(stack_pixels([view.resize(picture)]), cpu))
    numbers = [part.abs().mean() for part in features.pooled[0].chunk(_SUMS)]
    if network.has_head:
        caption = Annotation([START, len(SPECIAL_PIECES), END], [1], (0,), "a photo")
        targets = (objective := network.objective).targets([[caption]])
        # A contrastive loss on a batch of one would say nothing about the head.
        rows = objective.embeddings(network, features, targets).values()
        numbers += [number for row in rows for number in row.flatten()[:_SUMS]]
        numbers += objective.separable_sums(network, features, targets).values()
    return [number.item() for number in numbers]


def agrees(found: list[float], recorded: list[float]) -> bool:
    return len(found) == len(recorded) and np.allclose(found, recorded, _TOLERANCE, 1e-6)
