"""A scan of 8-bit vectors, which reads a quarter of the memory, for an exact scan's candidates."""

import numpy as np
import simsimd
from numpy.typing import NDArray

from capsight.utils.vectors import Vectors

_LARGEST, _ROWS_AT_A_TIME = 127, 16_384


class CoarseScan:
    def __init__(self, vectors: Vectors) -> None:
        # A dimension's middle adds the same to every row's score, so it needs none of the bits.
        low, high = vectors.min(axis=0), vectors.max(axis=0)
        self._steps = (high - low).clip(1e-12) / (2 * _LARGEST)
        self._codes = np.empty(vectors.shape, np.int8)
        for start in range(0, len(vectors), _ROWS_AT_A_TIME):
            part = slice(start, start + _ROWS_AT_A_TIME)
            self._codes[part] = np.rint((vectors[part] - (low + high) / 2) / self._steps)

    def scores(self, query: Vectors) -> NDArray[np.float32]:
        """Each row's score: in nearly the cosines' order, but on another scale."""
        weights = query * self._steps
        codes = np.rint(_LARGEST * weights / np.abs(weights).max().clip(1e-30)).astype(np.int8)
        return np.asarray(simsimd.dot(codes, self._codes), np.float32)
