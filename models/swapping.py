"""Swaps a module's forward pass in training, and leaves its weights and their names alone."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn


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
