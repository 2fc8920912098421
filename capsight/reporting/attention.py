"""Draws where the model looked for each word of a caption."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capsight.reporting.contact_sheet import contact_sheet

_SIDE = 192
_DIMMEST = 0.12


def draw_attention(
    pixels: np.ndarray, caption: str, words: list[tuple[str, Tensor]]
) -> Image.Image:
    """The image as the model saw it, then once per word, lit where the attention is."""
    crop = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    tiles, dark = [(crop, caption)], Image.new("RGB", crop.size)
    for word, weights in words:
        light = _DIMMEST + (1 - _DIMMEST) * weights / weights.max()
        mask = Image.fromarray((255 * light).to("cpu", torch.uint8).numpy())
        tiles.append(
            (Image.composite(crop, dark, mask.resize(crop.size, Image.Resampling.BILINEAR)), word)
        )
    return contact_sheet(tiles)
