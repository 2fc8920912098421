"""Finds copies of one picture: resized, recompressed, brightened, or cropped by a tenth a side.

A perceptual hash proposes pairs. Each pair is then aligned, and its pixels must agree everywhere,
since two products in one packaging hash alike.
"""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from capsight.data.audit.neighbours import NeighbourIndex, linked
from capsight.data.audit.thumbnails import SIDE
from capsight.utils.vectors import Rows, Vectors, unit

Thumbnails = Callable[[Rows], NDArray[np.uint8]]
"""A function from rows to their thumbnails: (rows, side, side, 3)."""
Crop = tuple[float, ...]
"""The shares that are cut from the two ends of an axis."""

_WHOLE: Crop = (0.0, 0.0)
_HASHED_CROPS = [
    *((crop, crop) for crop in (_WHOLE, (0.05, 0.05), (0.1, 0.1))),
    *product([(0.09, 0.0), (0.0, 0.09)], repeat=2),
]
_ALIGNED_CROPS = list(product([0.0, 0.025, 0.05, 0.075, 0.1], repeat=2))
_HASHED_FREQUENCIES, _ALIGNED_FREQUENCIES, _COMPARED_SIDE = 6, 12, 16
_CANDIDATES, _LEAST_HASH_COSINE, _LEAST_ALIGNED_COSINE = 4, 0.8, 0.85
_BLOCK, _LARGEST_ERROR = 2, 0.5
_AT_A_TIME = 512


def copy_labels(rows: Rows, thumbnails: Thumbnails) -> Rows:
    """A label for each of the rows, which copies of one picture share."""

    def hashes(crops: tuple[Crop, ...]) -> Vectors:
        starts = range(0, len(rows), 8 * _AT_A_TIME)
        parts = (thumbnails(rows[start : start + 8 * _AT_A_TIME]) for start in starts)
        return np.concatenate([_hashes(part, *crops) for part in parts])

    if not len(rows):
        return rows
    index, proposed = NeighbourIndex(hashes((_WHOLE, _WHOLE))), []
    for crops in _HASHED_CROPS:
        found, cosines = index.nearest(hashes(crops), _CANDIDATES)
        places, ranks = np.nonzero(cosines >= _LEAST_HASH_COSINE)
        proposed.append(places * len(rows) + found[places, ranks])
    pairs = np.stack(np.divmod(np.unique(np.concatenate(proposed)), len(rows)), axis=1)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    is_copy = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _AT_A_TIME):
        originals, crops_of_them = map(thumbnails, rows[pairs[start : start + _AT_A_TIME]].T)
        is_copy[start : start + _AT_A_TIME] = _errors(originals, crops_of_them) <= _LARGEST_ERROR
    return linked(len(rows), *pairs[is_copy].T)


def _resampling(crop: Crop) -> Vectors:
    """The matrix that crops an axis of a thumbnail, and shrinks it to the compared side."""
    step = SIDE * (1 - sum(crop)) / _COMPARED_SIDE
    centres = SIDE * crop[0] + step * (np.arange(_COMPARED_SIDE) + 0.5)
    weights = np.exp(-2 * ((np.arange(SIDE) + 0.5 - centres[:, None]) / step) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@cache
def _cosine_transform(crop: Crop, frequencies: int) -> Vectors:
    """The matrix that crops an axis, and gives its lowest frequencies. The finer weigh more."""
    frequency = np.arange(frequencies)[:, None]
    basis = np.cos(np.pi * frequency * (np.arange(_COMPARED_SIDE) + 0.5) / _COMPARED_SIDE)
    return (np.sqrt(frequency + 0.5) * basis @ _resampling(crop)).astype(np.float32)


def _grey(thumbnails: NDArray[np.uint8]) -> Vectors:
    pixels = thumbnails.reshape(-1, 3).astype(np.float32)
    grey = (pixels @ np.array([0.3, 0.6, 0.1], np.float32)).reshape(thumbnails.shape[:3])
    return grey - grey.mean(axis=(1, 2), keepdims=True)


def _hashes(thumbnails: NDArray[np.uint8], down: Crop, across: Crop) -> Vectors:
    """pHash's coefficients, without the mean. They are not cut to bits, which loses crops."""
    left, right = (_cosine_transform(crop, _HASHED_FREQUENCIES) for crop in (down, across))
    return unit((left @ _grey(thumbnails) @ right.T).reshape(len(thumbnails), -1)[:, 1:])


_ALIGNING = np.stack([_cosine_transform(crop, _ALIGNED_FREQUENCIES) for crop in _ALIGNED_CROPS])
_COMPARING = np.stack([_resampling(crop) for crop in _ALIGNED_CROPS])


def _errors(originals: NDArray[np.uint8], crops: NDArray[np.uint8]) -> Vectors:
    """How far each second picture is from being a crop of the first, in units of its contrast."""
    count, first = len(originals), _grey(originals)
    wanted = _ALIGNING[0] @ _grey(crops) @ _ALIGNING[0].T
    wanted[:, 0, 0] = 0
    wanted = unit(wanted.reshape(count, -1)).reshape(wanted.shape)
    # The cosine for every crop of the rows with every crop of the columns, none of them built.
    cropped = _ALIGNING @ first[:, None]
    products = _flat(cropped) @ _flat(wanted[:, None] @ _ALIGNING).mT
    squares = _flat(cropped.mT @ cropped) @ _flat((_ALIGNING.mT @ _ALIGNING)[None]).mT
    squares -= (cropped[:, :, 0] @ _ALIGNING[:, 0].T) ** 2
    cosines = (products / np.sqrt(np.maximum(squares, 1e-3))).reshape(count, -1)
    errors = np.full(count, np.inf, np.float32)
    if len(alike := np.flatnonzero(cosines.max(axis=1) >= _LEAST_ALIGNED_COSINE)):
        down, across = np.divmod(cosines[alike].argmax(axis=1), len(_ALIGNED_CROPS))
        one, other = (images[alike].transpose(0, 3, 1, 2) for images in (originals, crops))
        aligned = _COMPARING[down, None] @ one @ _COMPARING[across, None].mT
        shrunk = _COMPARING[0] @ other @ _COMPARING[0].T
        errors[alike] = np.minimum(_worst_block(aligned, shrunk), _worst_block(shrunk, aligned))
    return errors


def _flat(matrices: Vectors) -> Vectors:
    return matrices.reshape(*matrices.shape[:2], -1)


def _worst_block(images: Vectors, targets: Vectors) -> Vectors:
    """The largest local difference, once each image has been given its target's brightness."""
    count, blocks = len(images), _COMPARED_SIDE // _BLOCK
    wanted = targets.reshape(count, -1)
    matched = np.empty_like(wanted)
    np.put_along_axis(matched, images.reshape(count, -1).argsort(axis=1), np.sort(wanted), 1)
    squares = ((matched - wanted) ** 2).reshape(count, 3, blocks, _BLOCK, blocks, _BLOCK)
    contrast = targets.std(axis=(2, 3)).mean(axis=1)
    return np.sqrt(squares.mean(axis=(1, 3, 5)).max(axis=(1, 2))) / np.maximum(contrast, 1e-3)
