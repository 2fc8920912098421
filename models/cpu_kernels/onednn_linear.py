"""Linear layers that train through the faster of torch's two matrix libraries for a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from capsight.models.cpu_kernels import capabilities

# oneDNN compiles kernels for each shape. With a new count of tokens at every step, it would do so
# without end, and splinter the heap as it discards the old ones.
_ROWS_AT_A_TIME = 32
# Below this, calling it costs more than it saves.
_FEWEST_MULTIPLICATIONS = 2**25


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, in_inference: bool = False) -> Tensor:
    multiply = _onednn_way(rows, weight) if in_inference or torch.is_grad_enabled() else None
    if multiply is None:
        return functional.linear(rows, weight, bias)
    flat = rows.flatten(0, -2)
    if spare := -len(flat) % _ROWS_AT_A_TIME:
        outputs = multiply(functional.pad(flat, (0, 0, 0, spare)), weight, bias)[:-spare]
    else:
        outputs = multiply(flat, weight, bias)
    return outputs.unflatten(0, rows.shape[:-1])


class OneDnnLinear(nn.Linear):
    """A layer for published models that are slow in inference too, and have no converted form."""

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias, in_inference=True)


def _onednn_way(rows: Tensor, weight: Tensor) -> Callable[..., Tensor] | None:
    if rows.device.type != "cpu":
        return None
    if torch.is_autocast_enabled("cpu"):
        return functional.linear  # In half precision, torch itself calls oneDNN.
    is_large = rows.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS
    return (
        _ByOneDnn.apply
        if is_large and rows.dtype == torch.float32 and capabilities.mkl_lags()
        else None
    )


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
