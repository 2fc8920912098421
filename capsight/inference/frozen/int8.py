"""The int8 recipe for a transformer, shared by the converted towers and the ONNX export.

In each linear layer, weights get one scale for each output. Activations get one scale for each
token, taken from that token as the model runs. So nothing is calibrated: the result is as good on
any images, and does not depend on the batch.
"""

import numpy as np
from numpy.typing import NDArray

LARGEST_ACTIVATION = 127
TINY = np.float32(1e-12)
"""Added to a scale, which a token of zeros would make zero."""


def quantized_weights(
    weights: NDArray[np.float32], bits: int
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """(outputs, inputs) as integers, and a column of their scales.

    Without VNNI a CPU sums pairs of products in 16 bits, where weights of 8 could saturate.
    """
    scales = (np.abs(weights).max(axis=1, keepdims=True) + TINY) / np.float32(2 ** (bits - 1) - 1)
    return np.rint(weights / scales).astype(np.int8), scales
