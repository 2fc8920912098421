"""Other ways to run the same backbone in training: by other kernels, recomputed, or compiled."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from capsight.config.schema import TrainConfig
from capsight.errors import CapsightError
from capsight.models.backbones.base import library_module
from capsight.models.cpu_kernels import im2col, onednn_linear, winograd
from capsight.models.hardware import Hardware
from capsight.utils.allocator import keep_freed_memory, return_freed_memory


@contextmanager
def executing(backbone: nn.Module, config: TrainConfig, hardware: Hardware) -> Iterator[None]:
    """Leaves the parameters' names, and evaluation, as they are."""
    if hardware.device.type == "cpu":
        (return_freed_memory if config.recompute else keep_freed_memory)()
    with ExitStack() as stack:
        if hardware.device.type == "cpu" and not config.compile:
            for layer in backbone.modules():
                if forward := _faster_on_a_cpu(layer, hardware.precision):
                    stack.enter_context(in_training(layer, forward))
        if (hardware.device.type, hardware.precision) == ("cpu", "bf16"):
            # There, the fused attention's backward pass takes many times as long.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for block in _blocks(library_module(backbone)) if config.recompute else ():
            stack.enter_context(in_training(block, _recomputed(block, config.compile)))
        if config.compile:
            stack.enter_context(in_training(backbone, torch.compile(backbone.forward)))
        try:
            yield
        except RuntimeError as error:
            if not (config.compile and type(error).__module__.startswith("torch._")):
                raise
            raise CapsightError(
                f"torch.compile failed ({str(error).strip().splitlines()[0]}). It needs a C++ "
                "compiler; install one, or set train.compile to false."
            ) from error


def _faster_on_a_cpu(layer: nn.Module, precision: str) -> Callable[..., Any] | None:
    if not isinstance(layer, nn.Conv2d):
        return None
    # Winograd's products are MKL's.
    if precision == "fp32" and not onednn_linear.mkl_lags():
        return partial(winograd.forward, layer) if winograd.is_plain_3x3(layer) else None
    return partial(im2col.forward, layer) if im2col.is_wide_3x3(layer) else None


def _blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """The outermost parts that hold layers with weights directly."""
    for child in parent.children():
        if any(list(layer.parameters(recurse=False)) for layer in child.children()):
            yield child
        else:
            yield from _blocks(child)


def _recomputed(block: nn.Module, is_compiled: bool) -> Callable[..., Any]:
    if is_compiled:
        # The compiler itself updates batch norm only once.
        return partial(checkpoint, block.forward, use_reentrant=False)
    return partial(
        checkpoint,
        block.forward,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _statistics_kept(block)),
    )


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """Or batch norm would count each batch twice."""
    saved = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, before in saved:
            buffer.data.copy_(before)


class _Either:
    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module, self._plain, self._forward = module, module.forward, forward

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return (self._forward if torch.is_grad_enabled() else self._plain)(*arguments, **options)

    def __deepcopy__(self, copies: dict[int, Any]) -> Callable[..., Any]:
        """A copy, such as a check makes, must not go on running the original's weights."""
        return MethodType(type(self._module).forward, copy.deepcopy(self._module, copies))


@contextmanager
def in_training(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module runs this forward wherever gradients are recorded."""
    module.forward = _Either(module, forward)
    try:
        yield
    finally:
        module.__dict__.pop("forward", None)
