"""The one place that swaps the CPU kernels in. Without it, every model runs plain torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from capsight.models.cpu_kernels import capabilities, im2col, onednn_linear, winograd
from capsight.models.swapping import SwappableLinear, in_training


@contextmanager
def cpu_kernels(
    network: nn.Module, convolutions: nn.Module | None, precision: str
) -> Iterator[None]:
    """Swaps in fast kernels for the text layers, and for the convolutions in that part."""
    with ExitStack() as stack:
        for layer in convolutions.modules() if convolutions is not None else ():
            if isinstance(layer, nn.Conv2d) and (forward := _faster(layer, precision)):
                stack.enter_context(in_training(layer, forward))
        for layer in network.modules():
            if isinstance(layer, SwappableLinear):
                layer.linear = onednn_linear.linear
                stack.callback(delattr, layer, "linear")
        if precision == "bf16":
            # There, the fused attention's backward pass takes many times as long.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def _faster(layer: nn.Conv2d, precision: str) -> Callable[..., Any] | None:
    # Winograd's products are MKL's.
    if precision == "fp32" and not capabilities.mkl_lags():
        return partial(winograd.forward, layer) if winograd.is_plain_3x3(layer) else None
    return partial(im2col.forward, layer) if im2col.is_wide_3x3(layer) else None
