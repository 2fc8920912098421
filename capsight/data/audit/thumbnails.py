"""What is measured of each image while it is decoded: a thumbnail, and its sharpness."""

import numpy as np
from PIL import Image

from capsight.data.images import open_to_suit
from capsight.data.pixel_range import PixelRange

SIDE = 32
"""The side of a thumbnail, which is squeezed to a square."""
MEASURED_SIDE = 96
"""The side at which sharpness is measured."""
_SHARPEST_SHARE = 0.01


def thumbnail_bytes(image: Image.Image) -> bytes:
    return image.resize((SIDE, SIDE), Image.Resampling.BOX).tobytes()


def thumbnail_of_file(content: bytes, pixel_range: PixelRange | None) -> bytes:
    """A JPEG is decoded at a fraction of its size."""
    return thumbnail_bytes(open_to_suit(content, lambda *_: MEASURED_SIDE, pixel_range)[0])


def sharpness(image: Image.Image) -> float:
    """Curvature over slope at the strongest edges: 1 or more for a step, and less as it blurs.

    Only the strongest count, so that a sharp subject before a soft background is sharp.
    """
    size = [min(side, MEASURED_SIDE) for side in image.size]
    grey = np.asarray(image.convert("L").resize((size[0], size[1])), np.float32)
    if min(size) < 3:
        return 1.0
    slope, curvature = (
        _mean_of_largest(np.concatenate([np.diff(grey, order, axis).ravel() for axis in (0, 1)]))
        for order in (1, 2)
    )
    return curvature / slope if slope else 1.0


def _mean_of_largest(values: np.ndarray) -> float:
    count = max(1, int(_SHARPEST_SHARE * len(values)))
    return float(np.partition(np.abs(values), -count)[-count:].mean())
