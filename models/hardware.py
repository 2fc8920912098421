"""Chooses the device and the precision."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch

from capsight.config.base import Precision
from capsight.errors import CapsightError
from capsight.models.cpu_kernels.capabilities import cpu_precision
from capsight.utils.terminal import warn

_Module = TypeVar("_Module", bound=torch.nn.Module)
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(
            self.device.type, _HALVES.get(self.precision), enabled=self.precision in _HALVES
        )

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        return f"CPU, {torch.get_num_threads()} threads, {self.precision}"


def choose_hardware(device: str = "auto", precision: Precision = "auto") -> Hardware:
    if device not in ("auto", "cpu", "cuda"):
        raise CapsightError(f"Unknown device {device}. Choose from: auto, cpu, cuda.")
    if device == "cuda" and not torch.cuda.is_available():
        raise CapsightError("The device is set to cuda, but torch sees no GPU. Set it to auto.")
    on_gpu = device != "cpu" and torch.cuda.is_available()
    if on_gpu and (reason := _why_unusable()):
        if device == "cuda":
            raise CapsightError(reason)
        _warn_once(f"{reason} Until then, the CPU is used.")
        on_gpu = False
    if precision == "auto":
        precision = gpu_precision(torch.cuda.get_device_capability()) if on_gpu else cpu_precision()
    if precision == "tf32" and not on_gpu:
        precision = "fp32"
    return Hardware(torch.device("cuda" if on_gpu else "cpu"), precision)


_warn_once = cache(warn)


def _why_unusable() -> str:
    """torch calls a GPU available even if it was built without kernels for it."""
    capability, built = torch.cuda.get_device_capability(), torch.cuda.get_arch_list()
    if torch.version.hip or has_kernels(capability, built):
        return ""
    return (
        f"This build of torch has no kernels for the {torch.cuda.get_device_name()} (compute "
        f"capability {capability[0]}.{capability[1]}); it has {', '.join(built)}. Install a build "
        "for that GPU: see pytorch.org/get-started/locally."
    )


def has_kernels(capability: tuple[int, int], built: Sequence[str]) -> bool:
    """`sm_86` runs on 8.6 and up within version 8; `compute_86` is compiled for any later GPU."""
    for kind, _, digits in (name.rstrip("af").partition("_") for name in built):
        target = divmod(int(digits), 10)
        if target <= capability and (kind == "compute" or target[0] == capability[0]):
            return True
    return False


def gpu_precision(capability: tuple[int, int]) -> Precision:
    """Ampere brought native bf16, and Volta fp16 tensor cores."""
    if capability >= (8, 0):
        return "bf16"
    return "fp16" if capability >= (7, 0) else "fp32"


def place(network: _Module, device: torch.device) -> _Module:
    """Moves a network to a device. A second call moves nothing: the optimiser holds its tensors."""
    network.to(device)
    # By hand, because `to(memory_format=...)` fails on models with five-dimensional tensors.
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            placed = module.weight.data.to(memory_format=torch.channels_last)
            # torch copies a depthwise 1x1 kernel every time, though nothing changes.
            if placed.stride() != module.weight.stride():
                module.weight.data = placed
    return network


def to_device(value: Any, device: torch.device) -> Any:
    return each_tensor(value, lambda tensor: tensor.to(device, non_blocking=True))


def each_tensor(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Maps over tensors through named tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: each_tensor(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(each_tensor(item, change) for item in value)
    return value
