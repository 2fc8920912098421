"""Turns captions and labels into what an objective predicts. Runs in the loader's workers."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsight.config.schema import MaskingConfig
from capsight.config.tokens import MASK, SPECIAL_PIECES
from capsight.models.architecture import Architecture
from capsight.models.text.packing import Packed, pack

Ids = Sequence[int]


class Annotation(NamedTuple):
    tokens: Ids
    labels: Ids
    seed: Ids


class Bags(NamedTuple):
    """Tokens to be told from an image's mean feature, each with its weight in the loss."""

    images: Tensor
    tokens: Tensor
    weights: Tensor


class Targets(NamedTuple):
    labels: Tensor
    """(directions, predictions): the right answers."""
    terms: int
    """The denominator of each part of the loss."""
    inputs: Tensor
    """(directions, tokens): what each decoder reads. Empty for a classifier."""
    layout: Packed | None = None
    scored: Tensor | None = None
    """The token, or image, that each label belongs to. None: every token has one."""
    weights: Tensor | None = None
    bags: Bags | None = None

    def sharing_images(self, counts: Sequence[int]) -> "Targets":
        assert self.layout is not None
        return self._replace(layout=self.layout.sharing_images(counts))

    def to(self, device: torch.device) -> "Targets":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        return self._replace(
            labels=move(self.labels),
            inputs=move(self.inputs),
            layout=None if self.layout is None else self.layout.to(device),
            scored=None if self.scored is None else move(self.scored),
            weights=None if self.weights is None else move(self.weights),
            bags=None if self.bags is None else Bags(*map(move, self.bags)),
        )


def make_targets(architecture: Architecture, notes: Sequence[Annotation]) -> Targets:
    model, captions = architecture.model, [note.tokens for note in notes]
    match model.objective:
        case "bicaptioning" | "captioning":
            return caption_targets(captions, both_ways=model.objective == "bicaptioning")
        case "masked_lm":
            size = architecture.vocabulary_size
            corruptions = [corrupt(note.tokens, model.masking, size, note.seed) for note in notes]
            return masked_targets(captions, corruptions)
        case "token_classification":
            return class_targets(captions, first_scored=len(SPECIAL_PIECES))
        case "multilabel_classification":
            return class_targets([note.labels for note in notes], first_scored=1)
        case "classification":
            return class_targets([note.labels for note in notes], first_scored=0)


def caption_targets(captions: Sequence[Ids], both_ways: bool = True) -> Targets:
    """Next-token targets, forwards and on the whole sequence reversed."""
    directions = [captions, [caption[::-1] for caption in captions]][: 1 + both_ways]
    labels = torch.stack([_joined(caption[1:] for caption in texts) for texts in directions])
    inputs = torch.stack([_joined(caption[:-1] for caption in texts) for texts in directions])
    return Targets(labels, labels.shape[1], inputs, pack([len(c) - 1 for c in captions]))


def corrupt(caption: Ids, config: MaskingConfig, vocabulary_size: int, seed: Ids) -> dict[int, int]:
    """The picked positions, each with the token shown there: the mask, another, or its own."""
    random, inner = np.random.default_rng(seed), len(caption) - 2
    # Rounded first, or float error would make 0.07 of 100 tokens 8.
    count = math.ceil(round(config.proportion * inner, 9))
    shown = {}
    for position in sorted((1 + random.choice(inner, count, replace=False)).tolist()):
        draw = random.random()
        if count == 1 or draw < config.mask_probability:
            shown[position] = MASK
        elif draw < config.mask_probability + config.replace_probability:
            shown[position] = int(random.integers(len(SPECIAL_PIECES), vocabulary_size))
        else:
            shown[position] = caption[position]
    return shown


def masked_targets(captions: Sequence[Ids], corruptions: Sequence[dict[int, int]]) -> Targets:
    """Every picked position is scored, masked or not."""
    inputs: list[int] = []
    scored: list[int] = []
    for caption, shown in zip(captions, corruptions, strict=True):
        scored += [len(inputs) + position for position in shown]
        inputs += [shown.get(position, token) for position, token in enumerate(caption)]
    rows, layout = _joined([scored]), pack([len(caption) for caption in captions], causal=False)
    return Targets(
        _joined(captions)[rows][None], len(scored), _joined([inputs])[None], layout, rows
    )


def class_targets(labels: Sequence[Ids], first_scored: int) -> Targets:
    """An image's loss is the mean over its distinct labels; one with none is left out."""
    distinct = [sorted({label for label in own if label >= first_scored}) for own in labels]
    return Targets(
        labels=_joined(distinct)[None],
        terms=sum(map(bool, distinct)),
        inputs=_joined([])[None],
        scored=_joined([image] * len(own) for image, own in enumerate(distinct)),
        weights=torch.tensor([1 / len(own) for own in distinct for _ in own]),
    )


def _joined(sequences: Iterable[Ids]) -> Tensor:
    return torch.tensor([item for sequence in sequences for item in sequence], dtype=torch.long)
