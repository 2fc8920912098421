"""Named image transforms. Workers give uint8; the device makes floats of them."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from capsight.config.base import Section
from capsight.config.sections.images import EvalTransform
from capsight.data.pixel_range import PixelRange

Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"]


_LONGEST_ASPECT, _MOST_PIXELS_RESIZED = 32, 2**23


class PerPixel(Section):
    """The training images' statistics, from 0 to 1, each flattened from (3, side, side)."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Preprocessing(Section):
    """How a trained model expects its images. Stored with the weights."""

    size: int
    transforms: tuple[EvalTransform, ...]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    resize_to: int | None = None
    bgr: bool = False
    """Channels are reversed first, and `mean` and `std` are in that order."""
    per_pixel: PerPixel | None = None
    """Statistics in place of `mean` and `std`."""
    interpolation: Interpolation = "bilinear"
    squash: bool = False
    """`smallest_resize` makes both sides that long."""
    floor_crop: bool = False
    """An odd margin is split as transformers does it, and not as torchvision."""
    pixel_range: PixelRange | None = None
    """The range of the deep images that it was trained on."""

    def at(self, size: int | None, resize_to: int | None) -> "Preprocessing":
        """This preprocessing at another image size, with the same normalisation."""
        if not (size or resize_to):
            return self
        cropped = ("smallest_resize", "center_crop", *({"normalize"} & set(self.transforms)))
        view = {"size": size or self.size, "resize_to": resize_to, "transforms": cropped}
        return self.model_copy(update=view | {"squash": False})

    def resize(self, image: Image.Image) -> Image.Image:
        for name in self.transforms:
            if name == "smallest_resize" and self.squash:
                image = fixed_transform(
                    "global_resize", image, self.resize_to or self.size, None, self.interpolation
                )
            elif name == "center_crop" and self.floor_crop:
                left, top = ((side - self.size) // 2 for side in image.size)
                image = image.crop((left, top, left + self.size, top + self.size))
            else:
                image = fixed_transform(name, image, self.size, self.resize_to, self.interpolation)
        return image

    def normalize(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Converts uint8 (images, height, width, 3) to channels-last floats on the device."""
        pixels = pixels.to(device, non_blocking=True)
        images = (pixels.flip(3) if self.bgr else pixels).permute(0, 3, 1, 2).float()
        if "normalize" not in self.transforms:
            return images.div_(255)
        statistics = torch.tensor([self.mean, self.std])[:, :, None, None]
        if self.per_pixel:
            side = math.isqrt(len(self.per_pixel.mean) // 3)
            statistics = torch.tensor([self.per_pixel.mean, self.per_pixel.std])
            statistics = interpolate(statistics.view(2, 3, side, side), images.shape[2:])
        mean, std = (255 * statistics).to(device, non_blocking=True)
        # Whole rows of them: over an innermost axis of three, a CPU cannot vectorise.
        rows = (3, mean.shape[1], images.shape[3])
        mean, std = (
            statistic.expand(rows).permute(1, 2, 0).contiguous() for statistic in (mean, std)
        )
        images.permute(0, 2, 3, 1).sub_(mean).div_(std)
        return images


def stack_pixels(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images]))


def fixed_transform(
    name: EvalTransform,
    image: Image.Image,
    size: int,
    resize_to: int | None,
    interpolation: Interpolation = "bilinear",
) -> Image.Image:
    """Rounds as torchvision does, whose import would add seconds to every command."""
    if name == "smallest_resize":
        side, aspect = resize_to or size, max(image.size) / min(image.size)
        if aspect > _LONGEST_ASPECT and aspect * side**2 > _MOST_PIXELS_RESIZED:
            return _middle_resized(image, side, interpolation)
        width, height = (int(side * length / min(image.size)) for length in image.size)
        return image.resize((width, height), Image.Resampling[interpolation.upper()])
    if name == "center_crop":
        margins = (length - size for length in image.size)
        left, top = (round(margin / 2) if margin > 0 else -(-margin // 2) for margin in margins)
        return image.crop((left, top, left + size, top + size))
    if name == "global_resize":
        return image.resize((size, size), Image.Resampling[interpolation.upper()])
    return image  # `normalize` happens on the device.


def _middle_resized(image: Image.Image, side: int, interpolation: Interpolation) -> Image.Image:
    """Resizes only what a crop can reach of a long strip, which whole would take gigabytes."""
    whole = int(side * max(image.size) / min(image.size))
    # An even margin on both sides, so that a central crop is rounded as it would be in the whole.
    margin = max(0, (whole - _LONGEST_ASPECT * side) // 4 * 2)
    start, end = (edge * max(image.size) / whole for edge in (margin, whole - margin))
    # Pillow takes a box in single precision, so it gets a small one.
    reach = 4 * max(1, math.ceil(max(image.size) / whole))
    first, last = max(0, int(start) - reach), min(max(image.size), math.ceil(end) + reach)
    resample, kept = Image.Resampling[interpolation.upper()], whole - 2 * margin
    if image.width > image.height:
        box = (start - first, 0.0, end - first, float(image.height))
        return image.crop((first, 0, last, image.height)).resize((kept, side), resample, box)
    box = (0.0, start - first, float(image.width), end - first)
    return image.crop((0, first, image.width, last)).resize((side, kept), resample, box)
