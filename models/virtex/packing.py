"""How flat rows of tokens are arranged for attention.

Every linear layer of the text head works on a flat list of real tokens. Only attention needs to
know which caption a token is in, and a layout tells it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_TOKENS_ALIGNED, _COARSE_BUCKETS = 16, 5


class Layout(Protocol):
    def by_image(self, rows: Tensor) -> Tensor:
        """(rows, width) to (images, queries, width)."""

    def flat(self, grid: Tensor) -> Tensor:
        """The inverse of `by_image`."""

    def attend_to_text(self, qkv: Tensor, heads: int, dropout: float, layer: int) -> Tensor:
        """Self-attention, from (rows, 3 * width) to (rows, width)."""


def split_heads(grid: Tensor, heads: int) -> Tensor:
    return grid.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(grid: Tensor) -> Tensor:
    return grid.transpose(1, 2).flatten(2)


class Grid(NamedTuple):
    """Flat rows as the lines of a padded grid."""

    is_real: Tensor
    """(lines, longest): false where a shorter line has ended."""
    slots: Tensor
    """Each row's place in that grid, flattened. Found on the host, so a GPU never waits."""

    @classmethod
    def of(cls, lengths: Tensor) -> "Grid":
        is_real = torch.arange(int(lengths.max())) < lengths[:, None]
        return cls(is_real, is_real.flatten().nonzero().squeeze(1))

    def enlarged(self, lines: int, longest: int, rows: int) -> "Grid":
        """Filler rows take free slots, where no real token attends to them."""
        shape = self.is_real.shape
        is_real = pad(self.is_real, (0, longest - shape[1], 0, lines - shape[0]))
        return Grid(is_real, torch.argsort(~is_real.flatten(), stable=True)[:rows].clone())

    def padded(self, rows: Tensor) -> Tensor:
        grid = rows.new_zeros(self.is_real.numel(), rows.shape[1])
        return grid.index_copy_(0, self.slots, rows).unflatten(0, self.is_real.shape)

    def flat(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1).index_select(0, self.slots)


class Packed(NamedTuple):
    """Whole captions, end to end."""

    captions: Grid
    images: Grid
    causal: bool

    @property
    def positions(self) -> Tensor:
        return self.captions.slots % self.captions.is_real.shape[1]

    def sharing_images(self, counts: Sequence[int]) -> "Packed":
        """This layout with one image for each run of captions, so its keys are made once."""
        if len(counts) == len(self.captions.is_real):
            return self
        lengths = self.captions.is_real.sum(dim=1).split(list(counts))
        return self._replace(images=Grid.of(torch.stack([length.sum() for length in lengths])))

    def bucketed(self, max_length: int, coarse: bool) -> "Packed":
        """This layout in one of a few shapes, so that compiled code is reused.

        Filler rows come last.

        A bucket is about three standard deviations of a random batch's token count. Batches that
        are sorted by length range over all counts, and need `coarse` ones.
        """
        images = len(self.images.is_real)
        lines = _round_up(len(self.captions.is_real), images)
        per_image = _round_up(self.images.is_real.shape[1], max_length)
        most = min(lines * max_length, images * per_image)
        width = most / _COARSE_BUCKETS if coarse else 0.4 * max_length * math.sqrt(lines)
        rows = min(most, _round_up(len(self.captions.slots), _round_up(width, _TOKENS_ALIGNED)))
        return self._replace(
            captions=self.captions.enlarged(lines, max_length, rows),
            images=self.images.enlarged(images, per_image, rows),
        )

    def by_image(self, rows: Tensor) -> Tensor:
        return self.images.padded(rows)

    def flat(self, grid: Tensor) -> Tensor:
        return self.images.flat(grid)

    def attend_to_text(self, qkv: Tensor, heads: int, dropout: float, layer: int) -> Tensor:
        parts = self.captions.padded(qkv).chunk(3, -1)
        query, key, value = (split_heads(part, heads) for part in parts)
        # Padding follows every real token, so causality alone hides it.
        visible = None if self.causal else self.captions.is_real[:, None, None, :]
        mixed = scaled_dot_product_attention(query, key, value, visible, dropout, self.causal)
        return self.captions.flat(merge_heads(mixed))


def _round_up(count: float, unit: int) -> int:
    return math.ceil(count / unit) * unit


def filled(ids: Tensor, length: int, filler: int) -> Tensor:
    return pad(ids, (0, length - ids.shape[-1]), value=filler)


def pack(lengths: list[int], causal: bool = True) -> Packed:
    grid = Grid.of(torch.tensor(lengths))
    return Packed(grid, grid, causal)


class KeyValueCache:
    """One new token per hypothesis, with the keys and values of all the earlier ones."""

    def __init__(self, images: int) -> None:
        self._images = images
        self._keys_and_values: dict[int, Tensor] = {}

    def by_image(self, rows: Tensor) -> Tensor:
        # An image's hypotheses are queries on one copy of its keys and values.
        return rows.unflatten(0, (self._images, -1))

    def flat(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1)

    def attend_to_text(self, qkv: Tensor, heads: int, dropout: float, layer: int) -> Tensor:
        width = qkv.shape[1] // 3
        query, seen = qkv[:, None].split([width, 2 * width], dim=-1)
        if layer in self._keys_and_values:
            seen = torch.cat([self._keys_and_values[layer], seen], dim=1)
        self._keys_and_values[layer] = seen
        key, value = (split_heads(part, heads) for part in seen.chunk(2, -1))
        mixed = scaled_dot_product_attention(split_heads(query, heads), key, value)
        return merge_heads(mixed).squeeze(1)

    def keep(self, rows: Tensor) -> None:
        """Continue with these hypotheses, in this order."""
        self._keys_and_values = {i: seen[rows] for i, seen in self._keys_and_values.items()}
