"""Swaps a module's forward pass in training, and leaves its weights and their names alone."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


class _Either:
    def __init__(self, module: nn.Module, name: str, swapped: Callable[..., Any]) -> None:
        self._module, self._name = module, name
        self._plain, self._swapped = getattr(module, name), swapped

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return (self._swapped if torch.is_grad_enabled() else self._plain)(*arguments, **options)

    def __deepcopy__(self, copies: dict[int, Any]) -> Callable[..., Any]:
        """A copy, such as a check makes, must not go on running the original's weights."""
        plain = getattr(type(self._module), self._name)
        return MethodType(plain, copy.deepcopy(self._module, copies))


@contextmanager
def in_training(
    module: nn.Module, swapped: Callable[..., Any], name: str = "forward"
) -> Iterator[None]:
    """The module runs this in place of that method wherever gradients are recorded."""
    module.__dict__[name] = _Either(module, name, swapped)
    try:
        yield
    finally:
        module.__dict__.pop(name, None)


class SwappableLinear(nn.Module):
    """A layer whose matrix product a converter may replace."""

    linear: Callable[..., Tensor] = staticmethod(nn.functional.linear)
