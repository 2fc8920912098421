"""A tagger's head: zero-shot logits from the class names, plus a layer that starts at zero."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

NO_CLASS = -1
"""The column of the background, which is class 0 where an image can have several labels."""


class TaggerHead(nn.Module):
    name_weights: Tensor
    name_biases: Tensor
    columns: Tensor
    """Each class's column, numbered from 0."""
    is_exclusive: Tensor
    """For each class, whether an image has at most one label in its column."""
    temperatures: Tensor

    def __init__(self, width: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.linear = nn.Dropout(dropout), nn.Linear(width, classes)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("name_weights", torch.zeros(classes, width))
        self.register_buffer("name_biases", torch.zeros(classes))
        self.register_buffer("columns", torch.zeros(classes, dtype=torch.long))
        self.register_buffer("is_exclusive", torch.ones(classes, dtype=torch.bool))
        self.register_buffer("temperatures", torch.ones(classes))

    def forward(self, pooled: Tensor) -> Tensor:
        # At SigLIP's scale, half precision would round the logits by tenths.
        with torch.autocast(pooled.device.type, enabled=False):
            unit = normalize(pooled.float())
            learnt = self.linear(self.dropout(unit * math.sqrt(unit.shape[1])))
            return (unit @ self.name_weights.T + self.name_biases + learnt) / self.temperatures

    def by_column(self) -> list[tuple[Tensor, bool]]:
        members = [(self.columns == n).nonzero()[:, 0] for n in range(int(self.columns.max()) + 1)]
        return [(classes, bool(self.is_exclusive[classes[0]])) for classes in members]

    def probabilities(self, pooled: Tensor) -> Tensor:
        logits = self(pooled)
        found = logits.sigmoid() * (self.columns != NO_CLASS)
        for classes, is_exclusive in self.by_column():
            if is_exclusive:
                found[:, classes] = logits[:, classes].softmax(dim=1)
        return found

    def losses(self, logits: Tensor, has: Tensor) -> Tensor:
        """Each class's share of the loss, summed over the images.

        An image with no label in an exclusive column adds nothing there. The columns are reduced
        on the device, since `by_column` would make each step wait for it.
        """
        columns = (self.columns - NO_CLASS).expand_as(logits)
        empty = logits.new_zeros(len(logits), logits.shape[1] + 1)

        def over_its_column(values: Tensor, how: str) -> Tensor:
            reduced = empty.scatter_reduce(1, columns, values, how, include_self=False)
            return reduced.gather(1, columns)

        shifted = logits - over_its_column(logits.detach(), "amax")
        surprise = over_its_column(shifted.exp(), "sum").log() - shifted
        choices = surprise * has / over_its_column(has, "sum").clamp(min=1)
        tags = binary_cross_entropy_with_logits(logits, has, reduction="none")
        return torch.where(self.is_exclusive, choices, tags).sum(dim=0) * (self.columns != NO_CLASS)
