"""Linear layers that train through the faster of torch's two matrix libraries for a CPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below so many multiplications, setting oneDNN up for a new shape costs more than it saves.
_FEWEST_MULTIPLICATIONS = 2**25


@cache
def mkl_lags() -> bool:
    """On AMD's processors with AVX-512, MKL multiplies at under half of oneDNN's speed.

    By make and not by timing, since a resumed run must round as the first attempt did.
    """
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    trains_in_fp32 = (
        torch.is_grad_enabled()
        and (rows.device.type, rows.dtype) == ("cpu", torch.float32)
        and not torch.is_autocast_enabled("cpu")
    )
    if trains_in_fp32 and rows.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS and mkl_lags():
        return _ByOneDnn.apply(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    return functional.linear(rows, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _ByOneDnn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), given = context.saved_tensors, gradients[0]
        of_rows, of_weight, of_bias = context.needs_input_grad
        return (
            _product(given, weight.T) if of_rows else None,
            _product(given.T, rows.T) if of_weight else None,
            given.sum(dim=0) if of_bias else None,
        )
