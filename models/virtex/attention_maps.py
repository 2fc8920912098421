"""Where the forward decoder looks as it writes each token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsight.config.tokens import START
from capsight.models.hardware import to_device
from capsight.models.virtex.heads import TextHead
from capsight.models.virtex.packing import pack
from capsight.models.virtex.transformer import ImageAttention


def maps_by_word(pieces: Sequence[str], maps: Tensor) -> list[tuple[str, Tensor]]:
    """A word's map is the mean of its pieces' maps."""
    words: list[list[int]] = []
    for index, piece in enumerate(pieces):
        if piece.startswith(" ") or not words:
            words.append([])
        words[-1].append(index)
    return [("".join(pieces[i] for i in word).strip(), maps[word].mean(dim=0)) for word in words]


@torch.no_grad()
def attention_maps(head: TextHead, feature_map: Tensor, tokens: Sequence[int]) -> Tensor:
    """(tokens, height, width) for one image's (channels, height, width): the last layer's."""
    inputs = torch.tensor([START, *tokens], device=feature_map.device)
    layout = to_device(pack([len(inputs)]), feature_map.device)
    last = [module for module in head.modules() if isinstance(module, ImageAttention)][-1]
    calls: list[tuple[Any, ...]] = []
    with last.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        memories = head.transformer.memorize(head.project(feature_map[None]))
        head.transformer(head.embedding(inputs, layout.positions), layout, memories)
    # The row that reads a token is the one that writes the next.
    return last.weights(*calls[0])[:-1].unflatten(1, feature_map.shape[1:])
