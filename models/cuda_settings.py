"""torch's process-wide choices of CUDA kernels, set for one block at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.backends import cuda, cudnn


class Kernels(NamedTuple):
    tf32_products: bool
    tf32_convolutions: bool
    cudnn_attention: bool
    """Whether to use cuDNN's attention, which plans anew, slowly, for each caption length."""

    @classmethod
    def current(cls) -> "Kernels":
        # The older flags, `allow_tf32`, cannot be read once a caller has set these.
        precisions = (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
        return cls(precisions[0] == "tf32", precisions[1] == "tf32", cuda.cudnn_sdp_enabled())

    def apply(self) -> None:
        cuda.matmul.allow_tf32, cudnn.allow_tf32 = self.tf32_products, self.tf32_convolutions
        cuda.enable_cudnn_sdp(self.cudnn_attention)


_lock, _earlier = threading.Lock(), list[Kernels]()


@contextmanager
def cuda_kernels(tf32: bool = False, cudnn_attention: bool = False) -> Iterator[None]:
    """Sets CUDA's precision.

    The default is real fp32, where torch's rounds convolutions to TF32. The last block to end, in
    any thread, puts the caller's settings back.
    """
    with _lock:
        _earlier.append(Kernels.current())
        Kernels(tf32, tf32, cudnn_attention).apply()
    try:
        yield
    finally:
        with _lock:
            _earlier.pop().apply()
