"""An exponential moving average (EMA) of the weights, and of batch norm's statistics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from capsight.models.weights import changing_weights


def move_towards(tensors: Iterable[Tensor], targets: Iterable[Tensor], share: float) -> None:
    """Updates the averages, all in one kernel."""
    get_ema_multi_avg_fn(1 - share)(list(tensors), list(targets), None)


class EMA:
    def __init__(self, network: nn.Module, decay: float) -> None:
        weights = changing_weights(network)
        self._live = {
            name: weight for name, weight in weights.items() if weight.is_floating_point()
        }
        self.values = {name: weight.clone() for name, weight in self._live.items()}
        self._decay = decay

    def after_update(self, updates_done: int) -> None:
        # Short at first, or the random start would linger.
        decay = min(self._decay, updates_done / (updates_done + 9))
        move_towards(self.values.values(), self._live.values(), 1 - decay)

    def apply(self) -> None:
        for name, weight in self._live.items():
            weight.copy_(self.values[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        trained = [tensor.clone() for tensor in self._live.values()]
        self.apply()
        try:
            yield
        finally:
            for live, before in zip(self._live.values(), trained, strict=True):
                live.copy_(before)
