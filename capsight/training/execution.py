"""Other ways to run the same network: CPU kernels, activation checkpointing, torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from capsight.config.schema import TrainConfig
from capsight.errors import CapsightError, error_line
from capsight.models.backbones.base import Backbone
from capsight.models.cpu_kernels.converter import cpu_kernels
from capsight.models.cuda_settings import cuda_kernels
from capsight.models.hardware import Hardware
from capsight.models.network import Network
from capsight.models.swapping import in_training
from capsight.utils.process import scoped_environment, tune_allocator

_MOST_SHAPES = 64
"""Buckets, times the resolutions of a run. Past torch's own limit of 8, it would run uncompiled."""


@contextmanager
def executing(network: nn.Module, config: TrainConfig, hardware: Hardware) -> Iterator[None]:
    """Leaves the parameters' names, evaluation, and afterwards torch's settings as they are."""
    backbone = cast(Backbone, network.get_submodule("visual.cnn"))
    with ExitStack() as stack:
        if hardware.device.type == "cpu":
            tune_allocator(keep_freed_memory=not config.recompute)
            # Of what is compiled, the compiler chooses the kernels.
            text_layers = nn.Module() if config.compile == "all" else network
            convolutions = None if config.compile else backbone
            stack.enter_context(cpu_kernels(text_layers, convolutions, hardware.precision))
        stack.enter_context(_chosen_kernels(config, hardware))
        for block in backbone.checkpoint_blocks() if config.recompute else ():
            stack.enter_context(in_training(block, _recomputed(block, bool(config.compile))))
        if config.compile:
            stack.enter_context(_compiled(network, backbone, config, hardware))
        yield


@contextmanager
def _chosen_kernels(config: TrainConfig, hardware: Hardware) -> Iterator[None]:
    """A check that trains inside a deterministic run is deterministic too."""
    cudnn, was_exact = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    is_exact = config.deterministic or was_exact
    # Benchmarking may pick other kernels on another run.
    flags = {"deterministic": is_exact, "benchmark": config.cudnn_benchmark and not is_exact}
    has_fixed_shapes = config.compile == "all" and not is_exact
    with ExitStack() as stack:
        for flag, value in flags.items():
            stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        stack.enter_context(cuda_kernels(hardware.precision != "fp32", has_fixed_shapes))
        if is_exact and not was_exact:
            # Read when cuBLAS first runs, and only by releases of CUDA before 13.
            stack.enter_context(scoped_environment({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}))
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def _compiled(
    network: nn.Module, backbone: Backbone, config: TrainConfig, hardware: Hardware
) -> Iterator[None]:
    is_replayed = config.cuda_graphs and hardware.device.type == "cuda"
    options: dict[str, Any] = {"mode": "reduce-overhead"} if is_replayed else {}
    with ExitStack() as stack:
        if config.compile == "all":
            options["dynamic"] = False
            stack.enter_context(torch.compiler.config.patch(recompile_limit=_MOST_SHAPES))  # type: ignore[attr-defined]
            head = torch.compile(cast(Network, network).run_head, **options)
            stack.enter_context(in_training(network, head, "run_head"))
        stack.enter_context(in_training(backbone, torch.compile(backbone.forward, **options)))
        try:
            yield
        except RuntimeError as error:
            # The compiler's errors are of types of its own, which have no public name.
            is_usual = isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError)
            if is_usual or type(error).__module__ == "builtins":
                raise
            raise CapsightError(
                f"torch.compile failed ({error_line(error)}). It needs a C++ "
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
    """Restores a block's buffers afterwards, or batch norm would count each batch twice."""
    saved = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, before in saved:
            buffer.data.copy_(before)
