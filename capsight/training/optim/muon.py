"""Muon (Jordan et al., 2024) for the hidden layers' weights, and AdamW for all else.

torch's own takes no convolutions, and always works in bf16, which most CPUs only emulate.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

_ROUNDS, _COEFFICIENTS, _MOMENTUM = 5, (3.4445, -4.7750, 2.0315), 0.95
# AdamW's usual root mean square, so that the same rates suit both (Liu et al., 2025).
_UPDATE_SIZE = 0.2


def hidden_weights(network: nn.Module, max_side: int | None = None) -> set[Tensor]:
    """The hidden matrices: not those that read pixels or tokens, nor those that write logits.

    A matrix's cost grows with the square of its shorter side, which `max_side` limits.
    """
    return {
        parameter
        for name, parameter in network.named_parameters()
        if parameter.dim() in (2, 4)
        and min(parameter.shape[:2]) > 3
        and min(len(parameter), parameter[0].numel()) <= (max_side or math.inf)
        and not name.startswith(
            ("textual.embedding.", "textual.output.", "text_encoder.embedding.")
        )
        and not (name.startswith("text_tower.") and ".embeddings." in name)
    }


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by Newton and Schulz's iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    first, third, fifth = _COEFFICIENTS
    result = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ROUNDS):
        gram = result @ result.T
        factor = torch.addmm(gram, gram, gram, beta=third, alpha=fifth)
        result = torch.addmm(result, factor, result, beta=first)
    return result


class Muon(torch.optim.Optimizer):
    """The Muon optimiser. It is not fused, so that the loss scaler skips a step that overflowed."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        hidden: Collection[Tensor],
        betas: tuple[float, float],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._adamw = torch.optim.AdamW(groups, betas=betas, fused=True)
        super().__init__(self._adamw.param_groups, {})
        self.state, self._hidden, self._dtype = self._adamw.state, hidden, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._hidden and weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None
        return self._adamw.step(closure)

    def _update(self, weight: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        ahead = gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        # As a channels-last kernel lies in memory.
        ahead, target = ahead.movedim(1, -1), weight.movedim(1, -1)
        update = orthogonalized(ahead.flatten(1).to(self._dtype))
        size = _UPDATE_SIZE * math.sqrt(max(update.shape))
        target.mul_(1 - rate * decay).sub_(update.reshape(target.shape), alpha=rate * size)
