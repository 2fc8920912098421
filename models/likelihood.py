"""How likely each of many captions is, given one image."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from capsight.models.layouts import Packed
from capsight.models.network import Network
from capsight.models.targets import Targets


class _OnOneImage(Packed):
    """Every token is a query on the same keys and values, which are thus made only once."""

    def by_image(self, rows: Tensor) -> Tensor:
        return rows[None]

    def flat(self, grid: Tensor) -> Tensor:
        return grid[0]

    def attend_to_text(self, qkv: Tensor, heads: int, dropout: float, layer: int) -> Tensor:
        return Packed(*self).attend_to_text(qkv, heads, dropout, layer)


def log_likelihoods(network: Network, feature_map: Tensor, captions: Targets) -> Tensor:
    """One for each caption, summed over its tokens and the model's directions."""
    layout = captions.layout
    assert layout is not None
    parts = network.logits(feature_map[None], captions._replace(layout=_OnOneImage(*layout)))
    losses = [
        cross_entropy(logits, labels, reduction="none")
        for logits, labels in zip(parts.values(), captions.labels, strict=True)
    ]
    return -layout.by_image(torch.stack(losses, dim=1)).sum(dim=(1, 2))
