"""A few numbers that a bundle gives for a fixed picture, by which to know it again."""

import numpy as np
import torch
from PIL import Image

from capsight.config.tokens import END, SPECIAL_PIECES, START
from capsight.inference.bundle import Bundle
from capsight.inference.model import see
from capsight.models.backbones.base import pool
from capsight.models.targets import Annotation, make_targets

_SUMS = 8
# Other processors round otherwise.
_TOLERANCE = 1e-3


@torch.no_grad()
def golden_outputs(bundle: Bundle) -> list[float]:
    """Registered versions store these, so what they are must never change."""
    y, x, channel = np.indices((96, 128, 3))
    picture = Image.fromarray(((x * (channel + 2) + y * y // (channel + 5)) % 256).astype(np.uint8))
    network = bundle.network.place(torch.device("cpu")).eval()
    (seen,) = see(bundle, picture, 1, torch.device("cpu"))
    numbers = [part.abs().mean() for part in pool(seen.feature_map)[0].chunk(_SUMS)]
    if network.textual:
        note = Annotation([START, len(SPECIAL_PIECES), END], [1], (0,))
        numbers += network.loss_sums(
            seen.feature_map, make_targets(network.architecture, [note])
        ).values()
    return [number.item() for number in numbers]


def agrees(found: list[float], recorded: list[float]) -> bool:
    return len(found) == len(recorded) and np.allclose(found, recorded, _TOLERANCE, 1e-6)
