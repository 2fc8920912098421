"""Whatever a caller gives as images, one PIL image after another."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from capsight.data.images import ImageInput, image_paths, open_image
from capsight.errors import CapsightError

OneOrMore = ImageInput | NDArray[Any] | Tensor
Images = OneOrMore | Iterable[OneOrMore]
_CHANNELS = (1, 3, 4)


def each_image(given: Images) -> Iterator[Image.Image]:
    if isinstance(given, str | os.PathLike):
        yield from map(open_image, image_paths([given]))
    elif isinstance(given, bytes | Image.Image):
        yield open_image(given)
    elif isinstance(given, Tensor):
        pixels = given.detach().cpu()
        yield from _from_array(
            (pixels.float() if pixels.is_floating_point() else pixels).numpy(), -3
        )
    elif isinstance(given, np.ndarray) and given.dtype.kind in "buif":
        yield from _from_array(given, -1)
    elif isinstance(given, Iterable):
        yield from (image for item in given for image in each_image(item))
    else:
        raise CapsightError(
            f"A {type(given).__name__} is no image. Give paths, folders, encoded bytes, "
            "PIL images, arrays or tensors."
        )


def _from_array(pixels: NDArray[Any], usual_axis: int) -> Iterator[Image.Image]:
    """Where both ends could be the channels, NumPy's are last and torch's first."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    axes = (usual_axis, -4 - usual_axis) if pixels.ndim in (3, 4) else ()
    axis = next((own for own in axes if pixels.shape[own] in _CHANNELS), None)
    if axis is None or 0 in pixels.shape[-3:]:
        raise CapsightError(
            f"An array of shape {pixels.shape} is no image. Give (height, width, channels) or "
            "(channels, height, width) with 1, 3 or 4 channels, or a batch of those."
        )
    pixels = np.moveaxis(pixels, axis, -1)
    most = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255
    for one in pixels if pixels.ndim == 4 else [pixels]:
        if not (one.min() >= -1e-4 and one.max() <= most + 1e-4):
            raise CapsightError(
                f"These {one.dtype} pixels run from {one.min()} to {one.max()}, not within 0 to "
                f"{most}. Give them unnormalised: the model does its own preprocessing."
            )
        scaled = (
            one if one.dtype == np.uint8 else np.rint(one * np.float32(255 / most)).astype(np.uint8)
        )
        yield open_image(Image.fromarray(scaled[..., 0] if one.shape[2] == 1 else scaled))
