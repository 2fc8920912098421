"""Turns captions into what an objective predicts. Runs in the loader's workers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsight.models.layouts import Packed, pack


class Targets(NamedTuple):
    inputs: Tensor
    """(directions, tokens): what each decoder reads."""
    labels: Tensor
    """(directions, tokens): what it should say."""
    layout: Packed

    @property
    def terms(self) -> int:
        """The denominator of each part of the loss."""
        return self.labels.shape[1]

    def to(self, device: torch.device) -> "Targets":
        inputs, labels, *layout = (
            tensor.to(device, non_blocking=True)
            for tensor in (self.inputs, self.labels, *self.layout)
        )
        return Targets(inputs, labels, Packed(*layout))


def caption_targets(captions: Sequence[Sequence[int]]) -> Targets:
    """Next-token targets, forwards and on the whole sequence reversed."""
    directions = [captions, [caption[::-1] for caption in captions]]
    return Targets(
        inputs=torch.tensor([[t for c in texts for t in c[:-1]] for texts in directions]),
        labels=torch.tensor([[t for c in texts for t in c[1:]] for texts in directions]),
        layout=pack([len(caption) - 1 for caption in captions]),
    )
