"""Other ways to run the same network: CPU kernels, activation checkpointing, torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from capsight.config.schema import TrainConfig
from capsight.errors import CapsightError
from capsight.models.backbones.base import Backbone
from capsight.models.cpu_kernels.converter import cpu_kernels
from capsight.models.hardware import Hardware
from capsight.models.swapping import in_training
from capsight.utils.process import tune_allocator


@contextmanager
def executing(network: nn.Module, config: TrainConfig, hardware: Hardware) -> Iterator[None]:
    """Leaves the parameters' names, evaluation, and afterwards torch's settings as they are."""
    backbone = cast(Backbone, network.get_submodule("visual.cnn"))
    with ExitStack() as stack:
        if hardware.device.type == "cpu":
            tune_allocator(keep_freed_memory=not config.recompute)
            convolutions = None if config.compile else backbone
            stack.enter_context(cpu_kernels(network, convolutions, hardware.precision))
        # Benchmarking may pick other kernels on another run, which would undo determinism.
        benchmark = config.cudnn_benchmark and not config.cudnn_deterministic
        for flag, value in ("deterministic", config.cudnn_deterministic), ("benchmark", benchmark):
            stack.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
            setattr(torch.backends.cudnn, flag, value)
        for block in backbone.checkpoint_blocks() if config.recompute else ():
            stack.enter_context(in_training(block, _recomputed(block, config.compile)))
        if config.compile:
            stack.enter_context(in_training(backbone, torch.compile(backbone.forward)))
        try:
            yield
        except RuntimeError as error:
            # The compiler's errors are of types of its own, which have no public name.
            is_usual = isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError)
            if not config.compile or is_usual or type(error).__module__ == "builtins":
                raise
            raise CapsightError(
                f"torch.compile failed ({str(error).strip().splitlines()[0]}). It needs a C++ "
                "compiler; install one, or set train.compile to false."
            ) from error


def _recomputed(block: nn.Module, is_compiled: bool) -> Callable[..., Any]:
    if is_compiled:
        # The compiler itself updates batch norm only once.
        return partial(checkpoint, block.forward, use_reentrant=False)
    return partial(
        checkpoint,
        block.forward,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), buffers_kept(block)),
    )


@contextmanager
def buffers_kept(block: nn.Module) -> Iterator[None]:
    """Or batch norm would count each batch twice."""
    saved = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, before in saved:
            buffer.data.copy_(before)
