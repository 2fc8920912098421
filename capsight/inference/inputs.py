"""Flattens whatever a caller gives as images into paths, bytes and PIL images."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from capsight.data.deep_images import DeepImage, UnusableError
from capsight.data.images import ImageInput, image_paths, open_image
from capsight.data.pixel_range import PixelRange
from capsight.errors import CapsightError

OneOrMore = ImageInput | NDArray[Any] | Tensor
Images = OneOrMore | Iterable[OneOrMore]
_CHANNELS = (1, 3, 4)
_FAR_ABOVE_ONE = 16


def each_image(given: Images, pixel_range: PixelRange | None = None) -> Iterator[ImageInput]:
    if isinstance(given, str | os.PathLike):
        yield from image_paths([given])
    elif isinstance(given, bytes):
        yield given
    elif isinstance(given, Image.Image):
        # Here, since Pillow cannot load one image in two threads.
        yield open_image(given, None, pixel_range)
    elif isinstance(given, Tensor):
        pixels = given.detach().cpu()
        values = (pixels.float() if pixels.is_floating_point() else pixels).numpy()
        yield from _from_array(values, -3, pixel_range)
    elif isinstance(given, np.ndarray) and given.dtype.kind in "buif":
        yield from _from_array(given, -1, pixel_range)
    elif isinstance(given, Iterable):
        yield from (image for item in given for image in each_image(item, pixel_range))
    else:
        raise CapsightError(
            f"A {type(given).__name__} is not an image. Give paths, folders, encoded bytes, "
            "PIL images, arrays or tensors."
        )


def _from_array(
    pixels: NDArray[Any], usual_axis: int, pixel_range: PixelRange | None
) -> Iterator[Image.Image]:
    """Where both ends could be the channels, NumPy's are last and torch's first."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    axes = (usual_axis, -4 - usual_axis) if pixels.ndim in (3, 4) else ()
    axis = next((axis for axis in axes if pixels.shape[axis] in _CHANNELS), None)
    if pixel_range and axes and axis is None:
        axis = min(axes, key=pixels.shape.__getitem__)  # Any number of bands.
    if axis is None or 0 in pixels.shape[-3:]:
        raise CapsightError(
            f"An array of shape {pixels.shape} is not an image. Give (height, width, channels) or "
            "(channels, height, width) with 1, 3 or 4 channels, or a batch of those."
        )
    pixels = np.moveaxis(pixels, axis, -1)
    most = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255
    for one in pixels if pixels.ndim == 4 else [pixels]:
        if pixel_range and _holds_readings(one, pixel_range):
            try:
                yield pixel_range.to_rgb(DeepImage(one))
            except UnusableError as error:
                raise CapsightError(f"An array of shape {one.shape}: {error}. Give all.") from error
            continue
        if not (one.min() >= -1e-4 and one.max() <= most + 1e-4):
            raise CapsightError(
                f"These {one.dtype} pixels run from {one.min()} to {one.max()}, not within 0 to "
                f"{most}. Give them unnormalised: the model does its own preprocessing."
            )
        scaled = (
            one if one.dtype == np.uint8 else np.rint(one * np.float32(255 / most)).astype(np.uint8)
        )
        yield open_image(Image.fromarray(scaled[..., 0] if one.shape[2] == 1 else scaled))


def _holds_readings(one: NDArray[Any], pixel_range: PixelRange) -> bool:
    """Whether an array holds deep values, and not a picture from black to white."""
    if one.dtype.kind == "b" or one.dtype == np.uint8:
        return one.shape[2] not in _CHANNELS or (one.shape[2] == 4 and bool(pixel_range.bands))
    is_within_unit = one.dtype.kind == "f" and bool(((one >= 0) & (one <= 1)).all())
    return not (
        is_within_unit and one.shape[2] in _CHANNELS and min(pixel_range.high) > _FAR_ABOVE_ONE
    )
