"""The sample that later images are compared with, to see whether they have drifted."""

from pathlib import Path

import numpy as np
import torch

from capsight.evaluation.context import EvalContext, Part
from capsight.evaluation.features import feature_batches
from capsight.inference.bundle import Bundle
from capsight.prediction.drift import MOST_IMAGES
from capsight.utils.vectors import Vectors

_ENOUGH = 100


def reference_features(bundle: Bundle, prepared: Path, context: EvalContext) -> Vectors:
    """Pooled features of validation images: the backbone may see training ones differently.

    Training images make up for a validation split that is too small.
    """
    found: list[torch.Tensor] = []
    for split, most in (("val", MOST_IMAGES), ("train", _ENOUGH)):
        if (wanted := most - sum(map(len, found))) > 0:
            whole = Part.of(prepared, [split])
            rows = np.sort(np.random.default_rng(0).permutation(len(whole.rows))[:wanted]).tolist()
            part = Part(whole.shards, split, rows)
            found += [
                features.pooled
                for _, features in feature_batches(bundle, bundle.preprocessing, part, context)
            ]
    return torch.cat(found).numpy()
