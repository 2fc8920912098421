"""How likely each of many captions is, given one image."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from capsight.models.network import Network
from capsight.models.targets import Targets
from capsight.models.text.packing import Grid


def log_likelihoods(network: Network, feature_map: Tensor, captions: Targets) -> Tensor:
    """One for each caption, summed over its tokens and the model's directions."""
    layout = captions.layout
    assert layout is not None
    every = torch.arange(len(layout.captions.slots), device=feature_map.device)
    on_one_image = layout._replace(
        images=Grid(torch.ones_like(every[None], dtype=torch.bool), every)
    )
    parts = network.logits(feature_map[None], captions._replace(layout=on_one_image))
    losses = [
        cross_entropy(logits, labels, reduction="none")
        for logits, labels in zip(parts.values(), captions.labels, strict=True)
    ]
    return -layout.captions.padded(torch.stack(losses, dim=1)).sum(dim=(1, 2))
