"""Colour jitter as torchvision defines it. A worker draws it, and the device applies it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Jitter = tuple[tuple[int, float], ...]
"""Adjustments in their order, each with its amount. Empty: the image stays as it is."""

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_PROBABILITY = 0.8
_RANGES = ((0.6, 1.4), (0.6, 1.4), (0.6, 1.4), (-0.1, 0.1))


def draw_jitter(random: np.random.Generator) -> Jitter:
    if random.random() >= _PROBABILITY:
        return ()
    return tuple((kind, random.uniform(*_RANGES[kind])) for kind in random.permutation(4).tolist())


def jitter_each(images: Tensor, jitters: Sequence[Jitter]) -> Tensor:
    """Jitters one image at a time, to fit a CPU's cache. Pixels are (images, 3, H, W), 0 to 255."""
    results = torch.empty_like(images, dtype=torch.float)
    for image, result, jitter in zip(images, results, jitters, strict=True):
        planes = image.to(torch.float, memory_format=torch.contiguous_format, copy=True)
        for kind, amount in jitter:
            if kind == HUE:
                planes = _turn_hue(planes, amount)
                continue
            planes.mul_(amount)
            if kind != BRIGHTNESS:
                grey = _grey(planes)
                planes.add_(grey.mean() if kind == CONTRAST else grey, alpha=1 / amount - 1)
            planes.clamp_(0, 255)
        result.copy_(planes)
    return results


def jitter_together(images: Tensor, jitters: Sequence[Jitter]) -> Tensor:
    """Colour jitter for a GPU, in a fixed number of kernels: three blends, hue, three more."""
    # For each blend, the weights of the image, of its mean grey, and of its grey.
    table = np.zeros((7, 3, len(images), 1, 1, 1), np.float32)
    table[[0, 1, 2, 4, 5, 6], 0] = 1
    for number, jitter in enumerate(jitters):
        first = 3 - [kind for kind, _ in jitter].index(HUE) if jitter else 0
        for slot, (kind, amount) in enumerate(jitter, start=first):
            table[slot, 0, number] = amount
            if kind in (CONTRAST, SATURATION):
                table[slot, kind, number] = 1 - amount
    images, weights = images.float(), torch.from_numpy(table).to(images.device, non_blocking=True)
    for slot, (of_pixel, of_mean, of_grey) in enumerate(weights):
        if slot == 3:
            images = _turn_hue(images, of_pixel)
            continue
        grey = _grey(images)
        rest = torch.addcmul(of_mean * grey.mean(dim=(2, 3), keepdim=True), of_grey, grey)
        images = torch.addcmul(rest, of_pixel, images).clamp_(0, 255)
    return images.contiguous(memory_format=torch.channels_last)


def _grey(planes: Tensor) -> Tensor:
    red, green, blue = planes.split(1, dim=-3)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _turn_hue(planes: Tensor, turns: float | Tensor) -> Tensor:
    """HSV's hue, in sixths of a turn, with no branch: those are slow on a CPU."""
    red, green, blue = planes.split(1, dim=-3)
    low = red.minimum(green).minimum(blue)
    chroma = red.maximum(green).maximum(blue).sub_(low)
    from_red = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-3)).add_(1)
    hue = from_red.copysign_(green - blue).add_(6 * turns)
    from_primaries = torch.cat([hue, hue - 2, hue + 2], dim=-3)
    shares = from_primaries.abs_().sub_(3).abs_().sub_(1).clamp_(0, 1)
    return shares.mul_(chroma).add_(low)
