"""Instance masks, in the forms that COCO stores."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as masks


def run_lengths(mask: Any, box: Sequence[float], width: int, height: int) -> dict[str, Any]:
    """A mask's run lengths, from any of COCO's forms. An instance that has no mask gets its box."""
    if isinstance(mask, dict):
        return masks.frPyObjects(mask, height, width) if isinstance(mask["counts"], list) else mask
    left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
    polygons = [points for points in mask or () if len(points) >= 6]
    polygons = polygons or [[left, top, right, top, right, bottom, left, bottom]]
    return masks.merge(masks.frPyObjects(polygons, height, width))


def decoded(encoded: list[dict[str, Any]], width: int, height: int) -> NDArray[np.uint8]:
    """(masks, height, width)."""
    if not encoded:
        return np.zeros((0, height, width), np.uint8)
    # pycocotools predates NumPy 2's `copy` argument.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return np.ascontiguousarray(masks.decode(encoded).transpose(2, 0, 1))


def encoded(mask: NDArray[np.bool_]) -> dict[str, Any]:
    """A mask's run lengths, with text for its counts, as in a result file."""
    lengths = masks.encode(np.asfortranarray(mask, np.uint8))
    return {"size": lengths["size"], "counts": lengths["counts"].decode()}
