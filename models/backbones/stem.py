"""SigLIP's image tower in two parts, so that the tokens before its trained blocks can be cached."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class StemTokens(NamedTuple):
    """A stem's output, which a network takes in place of the images."""

    tokens: Tensor


class Stem(nn.Module):
    """The frozen blocks of a tower. It shares their weights, and is no part of the network."""

    def __init__(self, tower: Any, trained_blocks: int, image_size: int) -> None:
        super().__init__()
        self.embeddings, self.blocks = tower.embeddings, tower.encoder.layers[:-trained_blocks]
        self._is_stretched = image_size != tower.config.image_size
        self.output_size: int = tower.config.hidden_size * (
            (image_size // tower.config.patch_size) ** 2
        )

    @staticmethod
    def suits(tower: Any, trained_blocks: int) -> bool:
        config = tower.config
        is_siglip = config.model_type == "siglip_vision_model" and tower.use_head
        return is_siglip and trained_blocks < config.num_hidden_layers

    def forward(self, images: Tensor) -> tuple[Tensor]:
        tokens = self.embeddings(images, interpolate_pos_encoding=self._is_stretched)
        for block in self.blocks:
            tokens = block(tokens, None)
        return (tokens,)


def after_stem(tower: Any, trained_blocks: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The tower's last tokens, and its pooled output."""
    for block in tower.encoder.layers[-trained_blocks:]:
        tokens = block(tokens, None)
    tokens = tower.post_layernorm(tokens)
    return tokens, tower.head(tokens)
