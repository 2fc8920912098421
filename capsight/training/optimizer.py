"""The whole optimiser: two rates, selective decay, clipping, loss scaling and Lookahead."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from capsight.config.optimizer import LookaheadConfig, OptimizerConfig
from capsight.errors import CapsightError
from capsight.models.hardware import Hardware
from capsight.training.schedules import rate_multiplier

_UPDATES, _SLOW = "updates_done", "lookahead"


class Lookahead:
    def __init__(self, parameters: Sequence[Tensor], config: LookaheadConfig) -> None:
        self._config = config
        self._fast = [parameter.detach() for parameter in parameters]
        self.slow = [parameter.clone() for parameter in self._fast]

    def after_update(self, updates_done: int) -> None:
        if updates_done % self._config.steps == 0:
            torch._foreach_lerp_(self.slow, self._fast, self._config.alpha)
            torch._foreach_copy_(self._fast, self.slow)


def parameter_groups(network: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """A few groups: backbone or head, decayed or not, at the rate or twice it."""
    groups: dict[tuple[str, bool, int], dict[str, Any]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            part = "backbone" if name.startswith("visual.") else "head"
            decayed = not (config.no_decay and re.match(config.no_decay, name))
            factor = 2 if config.double_rate and re.match(config.double_rate, name) else 1
            empty = {"params": [], "part": part, "factor": factor}
            group = groups.setdefault((part, decayed, factor), empty)
            group["params"].append(parameter)
            group["weight_decay"] = config.weight_decay * decayed
    return list(groups.values())


class Optimizer:
    def __init__(
        self, network: nn.Module, config: OptimizerConfig, total_updates: int, hardware: Hardware
    ) -> None:
        self._config, self._total_updates = config, total_updates
        groups = parameter_groups(network, config)
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in network.named_parameters()}
        self._names = [names[parameter] for parameter in self._parameters]
        self._inner = (
            torch.optim.SGD(
                groups,
                momentum=config.momentum,
                dampening=config.dampening,
                nesterov=config.nesterov,
                fused=True,
            )
            if config.name == "sgd"
            else torch.optim.AdamW(groups, betas=(config.momentum, config.beta2), fused=True)
        )
        self._scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._lookahead = (
            Lookahead(self._parameters, config.lookahead) if config.lookahead.enabled else None
        )
        self.updates_done = 0
        self.rates: dict[str, float] = {}
        """Those of the latest update."""

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def update(self) -> Tensor:
        """Apply the accumulated gradients, and give their norm before clipping."""
        config = self._config
        multiplier = rate_multiplier(
            config.schedule, self.updates_done, self._total_updates, config.lr
        )
        backbone_lr = config.lr if config.backbone_lr is None else config.backbone_lr
        self.rates = {"backbone": backbone_lr * multiplier, "head": config.lr * multiplier}
        for group in self._inner.param_groups:
            group["lr"] = self.rates[group["part"]] * group["factor"]

        self._scaler.unscale_(self._inner)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if config.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self._parameters, config.clip_norm, norm, foreach=True)
        self._scaler.step(self._inner)
        self._scaler.update()
        self._inner.zero_grad()

        self.updates_done += 1
        if self._lookahead:
            self._lookahead.after_update(self.updates_done)
        return norm

    def state(self) -> dict[str, Tensor]:
        """As `PART/PARAMETER`, so that it fits however the parameters are grouped."""
        state = {_UPDATES: torch.tensor(self.updates_done)}
        for place, (name, parameter) in enumerate(zip(self._names, self._parameters, strict=True)):
            parts = dict(self._inner.state[parameter])
            parts |= {_SLOW: self._lookahead.slow[place]} if self._lookahead else {}
            state |= {f"{part}/{name}": value for part, value in parts.items() if value is not None}
        return {key: value.detach().cpu().contiguous().clone() for key, value in state.items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        config = self._config
        parts = ["step", "exp_avg", "exp_avg_sq"] if config.name == "adamw" else []
        parts += ["momentum_buffer"] if config.name == "sgd" and config.momentum else []
        parts += [_SLOW] if self._lookahead else []
        if odd := {_UPDATES, *(f"{p}/{name}" for p in parts for name in self._names)} ^ set(state):
            raise CapsightError(
                f"The stored optimiser state does not fit this optimiser, as in {min(odd)}. "
                "Use the earlier run's optimizer.name and lookahead, or unset start_from.optimizer."
            )
        self.updates_done = int(state[_UPDATES])
        for place, (name, parameter) in enumerate(zip(self._names, self._parameters, strict=True)):
            for part in parts:
                stored = state[f"{part}/{name}"].to(parameter.device)
                # Fused updates need the parameter's own memory layout.
                value = stored if part == "step" else torch.empty_like(parameter).copy_(stored)
                if self._lookahead and part == _SLOW:
                    self._lookahead.slow[place] = value
                else:
                    self._inner.state[parameter][part] = value
