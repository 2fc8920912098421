"""The whole optimiser: two rates, selective decay, clipping, loss scaling and Lookahead."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from capsight.config.schema import LookaheadConfig, OptimizerConfig
from capsight.models.hardware import Hardware
from capsight.training.schedules import rate_multiplier


class Lookahead:
    def __init__(self, parameters: Sequence[Tensor], config: LookaheadConfig) -> None:
        self._config = config
        self._fast = [parameter.detach() for parameter in parameters]
        self._slow = [parameter.clone() for parameter in self._fast]

    def after_update(self, updates_done: int) -> None:
        if updates_done % self._config.steps == 0:
            torch._foreach_lerp_(self._slow, self._fast, self._config.alpha)
            torch._foreach_copy_(self._fast, self._slow)


def parameter_groups(network: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """At most four groups: backbone or head, decayed or not."""
    groups: dict[tuple[str, bool], dict[str, Any]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            part = "backbone" if name.startswith("visual.") else "head"
            decayed = not (config.no_decay and re.match(config.no_decay, name))
            empty = {"params": [], "part": part, "weight_decay": config.weight_decay * decayed}
            groups.setdefault((part, decayed), empty)["params"].append(parameter)
    return list(groups.values())


class Optimizer:
    def __init__(
        self, network: nn.Module, config: OptimizerConfig, total_updates: int, hardware: Hardware
    ) -> None:
        self._config, self._total_updates = config, total_updates
        groups = parameter_groups(network, config)
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._inner = (
            torch.optim.SGD(groups, momentum=config.momentum, fused=True)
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
        multiplier = rate_multiplier(config.schedule, self.updates_done, self._total_updates)
        self.rates = {"backbone": config.backbone_lr * multiplier, "head": config.lr * multiplier}
        for group in self._inner.param_groups:
            group["lr"] = self.rates[group["part"]]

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
