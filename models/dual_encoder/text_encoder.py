"""A text tower that is trained here, in the shape of `model.head`."""

import torch
from torch import Tensor, nn

from capsight.models.architecture import Architecture
from capsight.models.virtex.heads import TokenEmbedding


class TextEncoder(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        config = shape.model.head
        self.embedding = TokenEmbedding(config, shape.vocabulary_size, shape.max_length)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                config.width,
                config.heads,
                config.feedforward,
                config.dropout,
                activation="gelu",
                batch_first=True,
                norm_first=config.norm == "pre",
            )
            for _ in range(config.layers)
        )

    def forward(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        """Maps tokens from (texts, longest) to the mean of each text's tokens."""
        rows = self.embedding(tokens, torch.arange(tokens.shape[1], device=tokens.device))
        for layer in self.layers:
            rows = layer(rows, src_key_padding_mask=~is_real)
        return (rows.float() * is_real[:, :, None]).sum(dim=1) / is_real.sum(dim=1, keepdim=True)
