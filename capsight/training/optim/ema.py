"""An exponential average of the weights, and of batch norm's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from capsight.models.weights import distinct_weights


class EMA:
    def __init__(self, network: nn.Module, decay: float) -> None:
        weights = distinct_weights(network)
        self._live = {name: own for name, own in weights.items() if own.is_floating_point()}
        self.values = {name: own.clone() for name, own in self._live.items()}
        self._decay = decay

    def after_update(self, updates_done: int) -> None:
        # Short at first, or the random start would linger.
        decay = min(self._decay, updates_done / (updates_done + 9))
        torch._foreach_lerp_(list(self.values.values()), list(self._live.values()), 1 - decay)

    def apply(self) -> None:
        torch._foreach_copy_(list(self._live.values()), list(self.values.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        own = [tensor.clone() for tensor in self._live.values()]
        self.apply()
        try:
            yield
        finally:
            torch._foreach_copy_(list(self._live.values()), own)
