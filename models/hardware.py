"""Chooses the device and the precision."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from capsight.config.schema import Precision
from capsight.errors import CapsightError
from capsight.models.cpu_kernels.capabilities import cpu_precision

_Module = TypeVar("_Module", bound=torch.nn.Module)
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(
            self.device.type, _DTYPES[self.precision], enabled=self.precision != "fp32"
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
    if precision == "auto":
        precision = gpu_precision(torch.cuda.get_device_capability()) if on_gpu else cpu_precision()
    return Hardware(torch.device("cuda" if on_gpu else "cpu"), precision)


def gpu_precision(capability: tuple[int, int]) -> Precision:
    """Ampere brought native bf16, and Volta fp16 tensor cores."""
    if capability >= (8, 0):
        return "bf16"
    return "fp16" if capability >= (7, 0) else "fp32"


def place(network: _Module, device: torch.device) -> _Module:
    """Called again, it moves nothing: the optimiser, EMA and Lookahead hold these tensors."""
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
    """Every tensor in it, through named tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(to_device(item, device) for item in value)
    return value
