"""Named image transforms. Workers give uint8; the device makes floats of them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional

from capsight.config.base import Section
from capsight.config.schema import EvalTransform, ImagesConfig

_FILTER = Image.Resampling.BILINEAR
_WIDEST_ASPECT = 4 / 3
_JITTER_PROBABILITY = 0.8
_JITTERS = (
    (functional.adjust_brightness, 0.6, 1.4),
    (functional.adjust_contrast, 0.6, 1.4),
    (functional.adjust_saturation, 0.6, 1.4),
    (functional.adjust_hue, -0.1, 0.1),
)


class Preprocessing(Section):
    """How a trained model expects its images. Stored with the weights."""

    size: int
    transforms: tuple[EvalTransform, ...]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def resize(self, image: Image.Image) -> Image.Image:
        for name in self.transforms:
            image = _fixed_transform(name, image, self.size)
        return image

    def normalize(self, pixels: Tensor, device: torch.device) -> Tensor:
        """From uint8 (images, height, width, 3) to channels-last floats on the device."""
        images = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).float()
        if "normalize" not in self.transforms:
            return images.div_(255)
        mean, std = (255 * torch.tensor([self.mean, self.std])).to(device, non_blocking=True)
        return images.sub_(mean[:, None, None]).div_(std[:, None, None])


def stack_pixels(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images]))


def augment(
    image: Image.Image, config: ImagesConfig, random: np.random.Generator
) -> tuple[Image.Image, bool]:
    """The training view of an image, and whether it is mirrored."""
    mirrored = False
    for name in config.train_transforms:
        if name == "random_resized_crop":
            box = random_crop_box(*image.size, config.min_crop_area, random)
            image = image.resize((config.resolution, config.resolution), _FILTER, box)
        elif name == "horizontal_flip":
            if random.random() < 0.5:
                image, mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), not mirrored
        elif name == "color_jitter":
            image = _jitter(image, random)
        else:
            image = _fixed_transform(name, image, config.resolution)
    return image, mirrored


def random_crop_box(
    width: int, height: int, min_area: float, random: np.random.Generator
) -> tuple[float, float, float, float]:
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


def _jitter(image: Image.Image, random: np.random.Generator) -> Image.Image:
    if random.random() < _JITTER_PROBABILITY:
        for index in random.permutation(len(_JITTERS)):
            adjust, low, high = _JITTERS[index]
            image = adjust(image, random.uniform(low, high))
    return image


def _fixed_transform(name: EvalTransform, image: Image.Image, size: int) -> Image.Image:
    if name == "smallest_resize":
        return functional.resize(image, size)
    if name == "center_crop":
        return functional.center_crop(image, size)
    if name == "global_resize":
        return image.resize((size, size), _FILTER)
    return image  # `normalize` happens on the device.
