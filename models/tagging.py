"""What a model that tags images shares with the task that scores it."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

SURE_FROM = 0.7
"""The calibrated probability from which a column's likeliest class is its answer."""


class TagHead(Protocol):
    def probabilities(self, pooled: Tensor) -> Tensor:
        """A calibrated probability for each image and class."""

    def by_column(self) -> list[tuple[Tensor, bool]]:
        """Each label column's classes, and whether they exclude one another."""


def multi_hot(labels: Iterable[Sequence[int]], classes: int) -> Tensor:
    rows = list(labels)
    has = torch.zeros(len(rows), classes)
    has[[at for at, row in enumerate(rows) for _ in row], [n for row in rows for n in row]] = 1
    return has
