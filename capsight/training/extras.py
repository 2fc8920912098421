"""What training may add to the captioning objectives. Validation has none of it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from capsight.config.tokens import MASK, SPECIAL_PIECES
from capsight.data.sampler import Example
from capsight.models.targets import Bags, Targets

_PARALLEL = 1


def inverse_frequencies(captions: Sequence[Sequence[int]], pieces: int) -> NDArray[np.float64]:
    """Of each piece, over these captions (SuperClass: Huang et al., 2024)."""
    holding = np.bincount([token for own in captions for token in set(own)], minlength=pieces)
    weights = np.log((1 + len(captions)) / (1 + holding))
    weights[: len(SPECIAL_PIECES)] = 0
    return weights


def with_bags(
    targets: Targets, examples: Sequence[Example], rarity: NDArray[np.float64], weight: float
) -> Targets:
    """An image counts by its tokens, so that the term shares the captions' denominator."""
    images, tokens, weights = [], [], []
    for number, example in enumerate(examples):
        distinct, counts = np.unique(np.concatenate(example.captions), return_counts=True)
        shares, terms = rarity[distinct] * counts, counts.sum() - len(example.captions)
        images += [number] * len(distinct)
        tokens += distinct.tolist()
        weights += (shares * weight * terms / max(shares.sum(), 1e-9)).tolist()
    return targets._replace(bags=Bags(*map(torch.tensor, (images, tokens, weights))))


def with_parallel_prediction(
    targets: Targets, examples: Sequence[Example], share: float
) -> Targets:
    """Some captions are shown only masks, so that each token must come from the image alone.

    As in CapPa (Tschannen et al., 2023), but still causal: masks have nothing to tell each other.
    """
    is_hidden: list[bool] = []
    for example in examples:
        draws = np.random.default_rng([*example.seed, _PARALLEL]).random(len(example.captions))
        for caption, draw in zip(example.captions, draws.tolist(), strict=True):
            is_hidden += [draw < share] * (len(caption) - 1)
    return targets._replace(inputs=targets.inputs.masked_fill(torch.tensor(is_hidden), MASK))
