"""Named image transforms. Workers give uint8; the device makes floats of them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms import functional

from capsight.config.base import Section
from capsight.config.images import EvalTransform, ImagesConfig

_FILTER = Image.Resampling.BILINEAR
_WIDEST_ASPECT = 4 / 3
_JITTER_PROBABILITY = 0.8
_JITTERS = (
    (functional.adjust_brightness, 0.6, 1.4),
    (functional.adjust_contrast, 0.6, 1.4),
    (functional.adjust_saturation, 0.6, 1.4),
    (functional.adjust_hue, -0.1, 0.1),
)


class PerPixel(Section):
    """Of the training images on a scale of 0 to 1, each flattened from (3, side, side)."""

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
    """In place of `mean` and `std`."""

    def at(self, size: int | None, resize_to: int | None) -> "Preprocessing":
        """The same pixel values, in another view."""
        if not (size or resize_to):
            return self
        cropped = ("smallest_resize", "center_crop", *({"normalize"} & set(self.transforms)))
        view = {"size": size or self.size, "resize_to": resize_to, "transforms": cropped}
        return self.model_copy(update=view)

    def resize(self, image: Image.Image) -> Image.Image:
        for name in self.transforms:
            image = _fixed_transform(name, image, self.size, self.resize_to)
        return image

    def normalize(self, pixels: Tensor, device: torch.device) -> Tensor:
        """From uint8 (images, height, width, 3) to channels-last floats on the device."""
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
        return images.sub_(mean).div_(std)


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
        elif name == "padded_crop":
            side, padding = config.resolution, config.crop_padding
            left, top = (
                int(random.integers(-padding, max(0, n - side) + padding + 1)) for n in image.size
            )
            image = image.crop((left, top, left + side, top + side))
        elif name == "horizontal_flip":
            if random.random() < 0.5:
                image, mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), not mirrored
        elif name == "color_jitter":
            image = _jitter(image, random)
        else:
            image = _fixed_transform(name, image, config.resolution, config.resize_to)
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


def _fixed_transform(
    name: EvalTransform, image: Image.Image, size: int, resize_to: int | None
) -> Image.Image:
    if name == "smallest_resize":
        return functional.resize(image, resize_to or size)
    if name == "center_crop":
        return functional.center_crop(image, size)
    if name == "global_resize":
        return image.resize((size, size), _FILTER)
    return image  # `normalize` happens on the device.
