"""NumPy's arrays of embeddings and of row numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Rows = NDArray[np.int64]


def unit(vectors: NDArray[Any]) -> Vectors:
    """The vectors at length 1. One of zeros stays so."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors / np.maximum(lengths, 1e-6)).astype(np.float32, copy=False)
