"""The training view of an image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.dlpack import from_dlpack

from capsight.config.sections.images import ImagesConfig
from capsight.data.images import open_image, open_to_suit
from capsight.data.pixel_range import PixelRange
from capsight.data.transforms.color_jitter import Jitter, draw_jitter, jitter_each, jitter_together
from capsight.data.transforms.preprocessing import Preprocessing, fixed_transform, stack_pixels

Box = tuple[float, float, float, float]
_WIDEST_ASPECT = 4 / 3
_BLIND_TO_COLOUR = {"horizontal_flip", "normalize"}
# Between these, torch resizes faster than Pillow, and Pillow can lend its memory.
_FEWEST_PIXELS, _MOST_PIXELS = 200**2, 1500**2


class AugmentedImage(NamedTuple):
    image: Image.Image
    mirrored: bool
    jitter: Jitter
    """Still to be applied."""


class Pixels(NamedTuple):
    """What crosses from a worker."""

    values: Tensor
    """Pixel values from 0 to 255, (images, height, width, 3)."""
    jitters: Sequence[Jitter]

    @classmethod
    def of(cls, views: Sequence[AugmentedImage]) -> "Pixels":
        return cls(stack_pixels([view.image for view in views]), [view.jitter for view in views])


def finish(preprocessing: Preprocessing, pixels: Pixels, device: torch.device) -> Tensor:
    """Jittered and normalised, on the device."""
    values = pixels.values.to(device, non_blocking=True)
    if any(pixels.jitters):
        jitter = jitter_each if device.type == "cpu" else jitter_together
        values = jitter(values.permute(0, 3, 1, 2), pixels.jitters).permute(0, 2, 3, 1)
    return preprocessing.normalize(values, device)


def augment(
    encoded: bytes,
    config: ImagesConfig,
    random: np.random.Generator,
    pixel_range: PixelRange | None = None,
) -> AugmentedImage:
    names, side = config.train_transforms, config.resolution
    if names[0] == "random_resized_crop":
        image, names = _cropped_while_decoded(encoded, config, random, pixel_range), names[1:]
    else:
        image = open_image(encoded, None, pixel_range)
    mirrored, jitter = False, Jitter()
    for place, name in enumerate(names):
        if name == "random_resized_crop":
            image = _resized(
                image, random_crop_box(*image.size, config.min_crop_area, random), side
            )
        elif name == "padded_crop":
            padding = config.crop_padding
            left, top = (
                int(random.integers(-padding, max(0, n - side) + padding + 1)) for n in image.size
            )
            image = image.crop((left, top, left + side, top + side))
        elif name == "horizontal_flip":
            if random.random() < 0.5:
                image, mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), not mirrored
        elif name == "color_jitter":
            jitter = draw_jitter(random)
            if not _BLIND_TO_COLOUR.issuperset(names[place + 1 :]):
                image, jitter = _jittered_now(image, jitter), ()
        else:
            image = fixed_transform(name, image, side, config.resize_to)
    return AugmentedImage(image, mirrored, jitter)


def random_crop_box(width: int, height: int, min_area: float, random: np.random.Generator) -> Box:
    for _ in range(10):
        area = width * height * random.uniform(min_area, 1)
        aspect = _WIDEST_ASPECT ** random.uniform(-1, 1)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            left, top = random.uniform(0, width - across), random.uniform(0, height - down)
            return left, top, min(left + across, width), min(top + down, height)
    # A long thin image: the largest central box of an allowed shape.
    across, down = min(width, height * _WIDEST_ASPECT), min(height, width * _WIDEST_ASPECT)
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


def _cropped_while_decoded(
    encoded: bytes,
    config: ImagesConfig,
    random: np.random.Generator,
    pixel_range: PixelRange | None,
) -> Image.Image:
    """The crop is drawn first, so that a JPEG is decoded no larger than the crop needs."""
    boxes: list[Box] = []

    def shorter_side(width: int, height: int) -> int:
        boxes.append(random_crop_box(width, height, config.min_crop_area, random))
        left, top, right, bottom = boxes[0]
        return math.ceil(min(width, height) * config.resolution / min(right - left, bottom - top))

    image, size = open_to_suit(encoded, shorter_side, pixel_range)
    # A reduced JPEG's last row and column are partial, so its size is not in proportion.
    factor = 2 ** round(math.log2(max(size) / max(image.size)))
    left, top, right, bottom = (edge / factor for edge in boxes[0])
    return _resized(image, (left, top, right, bottom), config.resolution)


def _resized(image: Image.Image, box: Box, side: int) -> Image.Image:
    left, top, right, bottom = map(round, box)
    if not _FEWEST_PIXELS <= (right - left) * (bottom - top) <= _MOST_PIXELS:
        return image.resize((side, side), Image.Resampling.BILINEAR, box)
    crop = image.crop((left, top, right, bottom))
    # Pillow keeps four bytes a pixel, as torch's vectorised kernel wants them.
    lent = from_dlpack(pa.array(crop).values).view(1, crop.height, crop.width, 4)
    resized = interpolate(lent.permute(0, 3, 1, 2), (side, side), mode="bilinear", antialias=True)
    rows = resized.permute(0, 2, 3, 1).contiguous().numpy()
    return Image.frombytes("RGB", (side, side), rows.data, "raw", "RGBX")


def _jittered_now(image: Image.Image, jitter: Jitter) -> Image.Image:
    (planes,) = jitter_each(stack_pixels([image]).permute(0, 3, 1, 2), [jitter])
    return Image.fromarray(planes.permute(1, 2, 0).round().byte().numpy())
