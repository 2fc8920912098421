"""A transformer decoder on flat tokens, with the parameter names of `nn.TransformerDecoder`."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from capsight.config.sections.model import HeadConfig
from capsight.models.swapping import SwappableLinear
from capsight.models.virtex.packing import Layout, merge_heads, split_heads

ImageMemory = tuple[Tensor, Tensor]
"""One layer's keys and values for the image positions: (images, heads, positions, head width)."""


class Linear(nn.Linear, SwappableLinear):
    def forward(self, input: Tensor) -> Tensor:
        return self.linear(input, self.weight, self.bias)


def new_linear(inputs: int, outputs: int, init_std: float) -> nn.Linear:
    layer = Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=init_std)
    nn.init.zeros_(layer.bias)
    return layer


class _Attention(SwappableLinear):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.width, self.heads, self.dropout = config.width, config.heads, config.dropout
        self.in_proj_weight = nn.Parameter(
            torch.randn(3 * self.width, self.width) * config.init_std
        )
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * self.width))
        self.out_proj = new_linear(self.width, self.width, config.init_std)

    @property
    def active_dropout(self) -> float:
        return self.dropout if self.training else 0.0


class SelfAttention(_Attention):
    def forward(self, rows: Tensor, layout: Layout, layer: int) -> Tensor:
        qkv = self.linear(rows, self.in_proj_weight, self.in_proj_bias)
        return self.out_proj(layout.attend_to_text(qkv, self.heads, self.active_dropout, layer))


class ImageAttention(_Attention):
    def memorize(self, image: Tensor) -> ImageMemory:
        both = self.linear(
            image, self.in_proj_weight[self.width :], self.in_proj_bias[self.width :]
        )
        key, value = both.chunk(2, dim=-1)
        return split_heads(key, self.heads), split_heads(value, self.heads)

    def forward(self, rows: Tensor, layout: Layout, memory: ImageMemory) -> Tensor:
        query = self._queries(rows, layout)
        mixed = scaled_dot_product_attention(query, *memory, dropout_p=self.active_dropout)
        return self.out_proj(layout.flat(merge_heads(mixed)))

    def weights(self, rows: Tensor, layout: Layout, memory: ImageMemory) -> Tensor:
        """(rows, image positions), the mean of the heads: the fused kernel never writes these."""
        query, key = self._queries(rows, layout), memory[0]
        scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1])
        return layout.flat(scores.softmax(dim=-1).mean(dim=1))

    def _queries(self, rows: Tensor, layout: Layout) -> Tensor:
        query = self.linear(
            rows, self.in_proj_weight[: self.width], self.in_proj_bias[: self.width]
        )
        return split_heads(layout.by_image(query), self.heads)


class DecoderLayer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.self_attn = SelfAttention(config)
        self.multihead_attn = ImageAttention(config)
        self.linear1 = new_linear(config.width, config.feedforward, config.init_std)
        self.linear2 = new_linear(config.feedforward, config.width, config.init_std)
        self.norm1 = nn.LayerNorm(config.width)
        self.norm2 = nn.LayerNorm(config.width)
        self.norm3 = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)
        self._norm_first = config.norm == "pre"

    def forward(self, rows: Tensor, layout: Layout, memory: ImageMemory, layer: int) -> Tensor:
        rows = self._residual(rows, self.norm1, lambda x: self.self_attn(x, layout, layer))
        rows = self._residual(rows, self.norm2, lambda x: self.multihead_attn(x, layout, memory))
        return self._residual(rows, self.norm3, self._feed_forward)

    def _residual(
        self, rows: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if self._norm_first:
            return rows + self.dropout(branch(norm(rows)))
        return norm(rows + self.dropout(branch(rows)))

    def _feed_forward(self, rows: Tensor) -> Tensor:
        return self.linear2(self.dropout(gelu(self.linear1(rows))))


class Decoder(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width) if config.norm == "pre" else nn.Identity()

    def memorize(self, image: Tensor) -> list[ImageMemory]:
        return [cast(DecoderLayer, layer).multihead_attn.memorize(image) for layer in self.layers]

    def forward(self, rows: Tensor, layout: Layout, memories: list[ImageMemory]) -> Tensor:
        for index, (layer, memory) in enumerate(zip(self.layers, memories, strict=True)):
            rows = layer(rows, layout, memory, index)
        return self.norm(rows)
