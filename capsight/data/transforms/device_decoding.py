"""JPEGs that a worker leaves encoded, for the device to decode, crop and flip.

The worker still draws the augmentation, so an image gets the same view on either path.
"""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.nn.functional import interpolate

from capsight.config.sections.images import ImagesConfig
from capsight.data.images import open_image
from capsight.data.transforms.augmentation import AugmentedImage, Box, Pixels, random_crop_box
from capsight.data.transforms.color_jitter import Jitter, draw_jitter
from capsight.data.transforms.preprocessing import stack_pixels

_MOST_PIXELS = 2000**2
"""A whole batch is decoded at once. A worker decodes larger photographs at a reduced size."""


class EncodedView(NamedTuple):
    jpeg: bytes
    box: Box
    mirrored: bool
    jitter: Jitter


def leave_encoded(
    encoded: bytes, config: ImagesConfig, random: np.random.Generator
) -> EncodedView | None:
    """Draws as `augment` does. None, with nothing drawn, if the worker must decode it."""
    if not (size := _plain_jpeg_size(encoded)):
        return None
    box, mirrored, jitter = random_crop_box(*size, config.min_crop_area, random), False, Jitter()
    for name in config.train_transforms:
        if name == "horizontal_flip":
            mirrored = random.random() < 0.5
        elif name == "color_jitter":
            jitter = draw_jitter(random)
    return EncodedView(encoded, box, mirrored, jitter)


def _plain_jpeg_size(encoded: bytes) -> tuple[int, int] | None:
    """nvJPEG converts no CMYK, and ignores EXIF's orientation."""
    # Whatever is wrong with the file, the worker's decoder will say.
    with suppress(Exception), Image.open(io.BytesIO(encoded), formats=["JPEG"]) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if is_upright and image.mode in ("RGB", "L") and image.width * image.height <= _MOST_PIXELS:
            return image.size
    return None


class EncodedPixels(NamedTuple):
    """What crosses from a worker, in a few tensors: each one costs a file descriptor."""

    jpegs: Tensor
    """End to end."""
    lengths: list[int]
    boxes: list[Box | None]
    """The crop of each image. None: the worker has decoded it, and it is the next in `ready`."""
    ready: Tensor | None
    mirrored: Tensor
    jitters: list[Jitter]
    side: int

    @classmethod
    def of(cls, views: Sequence[AugmentedImage | EncodedView], side: int) -> "EncodedPixels":
        jpegs = [view.jpeg for view in views if isinstance(view, EncodedView)]
        ready = [view.image for view in views if isinstance(view, AugmentedImage)]
        return cls(
            torch.from_numpy(np.frombuffer(bytearray().join(jpegs), np.uint8)),
            list(map(len, jpegs)),
            [view.box if isinstance(view, EncodedView) else None for view in views],
            stack_pixels(ready) if ready else None,
            torch.tensor([isinstance(view, EncodedView) and view.mirrored for view in views]),
            [view.jitter for view in views],
            side,
        )

    def decoded(self, device: torch.device) -> Pixels:
        """The pixels as a worker would have made them, but as floats on the device."""
        whole = iter(_decode(list(self.jpegs.split(self.lengths)), device) if self.lengths else ())
        ready = iter(() if self.ready is None else self.ready.to(device, non_blocking=True))
        crops = torch.stack(
            [
                _crop(next(whole), box, self.side) if box else next(ready).permute(2, 0, 1).float()
                for box in self.boxes
            ]
        )
        is_mirrored = self.mirrored.to(device, non_blocking=True)[:, None, None, None]
        crops = torch.where(is_mirrored, crops.flip(3), crops)
        return Pixels(crops.permute(0, 2, 3, 1).contiguous(), self.jitters)


def _crop(image: Tensor, box: Box, side: int) -> Tensor:
    left, top, right, bottom = map(round, box)
    left, top = min(left, image.shape[2] - 1), min(top, image.shape[1] - 1)
    crop = image[None, :, top : max(bottom, top + 1), left : max(right, left + 1)].float()
    return interpolate(crop, (side, side), mode="bilinear", antialias=True)[0]


def _decode(jpegs: list[Tensor], device: torch.device) -> list[Tensor]:
    from torchvision import io as codecs  # It takes a second, and only training needs it.

    if device.type == "cuda":
        # nvJPEG writes on a stream of its own, perhaps to memory that ours has yet to read.
        torch.cuda.current_stream(device).synchronize()
    try:
        with warnings.catch_warnings(action="ignore"):  # torchvision 0.29 deprecates its decoders.
            return codecs.decode_jpeg(jpegs, codecs.ImageReadMode.RGB, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        if len(jpegs) > 1:
            return [image for jpeg in jpegs for image in _decode([jpeg], device)]
        by_pillow = stack_pixels([open_image(jpegs[0].numpy().tobytes(), "A JPEG in the shards")])
        return [by_pillow[0].to(device, non_blocking=True).permute(2, 0, 1)]
