"""The textual head: a transformer over a caption's tokens and the image's feature map."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from capsight.config.sections.model import HeadConfig
from capsight.models.architecture import Architecture
from capsight.models.virtex.transformer import Decoder, new_linear

NO_LABEL = -100
"""`cross_entropy` leaves such a row out."""


class TokenEmbedding(nn.Module):
    def __init__(self, config: HeadConfig, vocabulary_size: int, max_length: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, config.width)
        self.positions = nn.Embedding(max_length, config.width)
        self.layer_norm = nn.LayerNorm(config.width, eps=1e-8)
        self.dropout = nn.Dropout(config.dropout)
        nn.init.normal_(self.words.weight, std=config.init_std)
        nn.init.normal_(self.positions.weight, std=config.init_std)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.dropout(self.layer_norm(self.words(tokens) + self.positions(positions)))


class TextHead(nn.Module):
    def __init__(
        self, config: HeadConfig, feature_size: int, vocabulary_size: int, max_length: int
    ) -> None:
        super().__init__()
        self.visual_projection = new_linear(feature_size, config.width, config.init_std)
        self.embedding = TokenEmbedding(config, vocabulary_size, max_length)
        self.transformer = Decoder(config)
        self.output = new_linear(config.width, vocabulary_size, config.init_std)
        self.output.weight = self.embedding.words.weight

    @classmethod
    def of(cls, shape: Architecture, feature_size: int) -> "TextHead":
        return cls(shape.model.head, feature_size, shape.vocabulary_size, shape.max_length)

    def project(self, feature_map: Tensor) -> Tensor:
        """(images, positions, width). From a channels-last map, the reshaping copies nothing."""
        return self.visual_projection(feature_map.permute(0, 2, 3, 1).flatten(1, 2))

    def loss_sum(
        self, hidden: Tensor, labels: Tensor, smoothing: float, chunk_size: int | None = None
    ) -> Tensor:
        """The summed cross-entropy. In chunks, the backward pass computes the logits again."""

        def of(rows: Tensor, chunk_labels: Tensor) -> Tensor:
            return cross_entropy(
                self.output(rows), chunk_labels, reduction="sum", label_smoothing=smoothing
            )

        if not chunk_size:
            return of(hidden, labels)
        chunks = zip(hidden.split(chunk_size), labels.split(chunk_size), strict=True)
        sums = [
            checkpoint(of, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in chunks
        ]
        return torch.stack(sums).sum()

    def bag_logits(self, pooled: Tensor) -> Tensor:
        """Logits through the projection and the embedding, which need no further weights."""
        return self.visual_projection(pooled) @ self.embedding.words.weight.T
