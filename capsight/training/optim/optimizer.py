"""The whole optimiser: two rates, selective decay, clipping, loss scaling and Lookahead."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from capsight.config.sections.optimizer import LookaheadConfig, OptimizerConfig
from capsight.errors import CapsightError
from capsight.models.hardware import Hardware
from capsight.models.weights import on_host
from capsight.training.distributed.ddp import broadcast
from capsight.training.distributed.world import SINGLE_PROCESS, World, gather
from capsight.training.optim.ema import EMA, move_towards
from capsight.training.optim.muon import Muon, hidden_weights
from capsight.training.optim.schedules import rate_multiplier

_UPDATES, _SLOW, _MOMENTUM = "updates_done", "lookahead", "momentum_buffer"
_AVERAGE, _SCALER = "average", ("scale", "_growth_tracker")


class Lookahead:
    def __init__(self, parameters: Mapping[str, Tensor], config: LookaheadConfig) -> None:
        self._config = config
        self._fast = list(parameters.values())
        self.slow = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    def after_update(self, updates_done: int) -> None:
        if updates_done % self._config.steps == 0 and self._fast:
            move_towards(self.slow.values(), self._fast, self._config.alpha)
            move_towards(self._fast, self.slow.values(), 1)


def _shared_out(parameters: Mapping[str, Tensor], ranks: int) -> list[dict[str, Tensor]]:
    """Divides parameters among ranks: the largest first, each to the rank that has least."""
    shares, sizes = [dict[str, Tensor]() for _ in range(ranks)], [0] * ranks
    for name, parameter in sorted(parameters.items(), key=lambda item: -item[1].numel()):
        least = sizes.index(min(sizes))
        shares[least][name] = parameter
        sizes[least] += parameter.numel()
    return shares


def parameter_groups(network: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """A few groups: backbone or head, decayed or not, at the rate or twice it."""
    groups: dict[tuple[str, bool, int], dict[str, Any]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            part = "backbone" if name.startswith(("visual.", "text_tower.")) else "head"
            decayed = not (config.no_decay and re.match(config.no_decay, name))
            factor = 2 if config.double_rate and re.match(config.double_rate, name) else 1
            empty = {"params": [], "part": part, "factor": factor}
            group = groups.setdefault((part, decayed, factor), empty)
            group["params"].append(parameter)
            group["weight_decay"] = config.weight_decay * decayed
    return list(groups.values())


def _inner_optimizer(
    groups: list[dict[str, Any]], config: OptimizerConfig, by_muon: set[Tensor], precision: str
) -> torch.optim.Optimizer:
    betas = (config.momentum, config.beta2)
    if config.name == "muon":
        return Muon(groups, by_muon, betas, torch.bfloat16 if precision == "bf16" else torch.float)
    if config.name == "adamw":
        return torch.optim.AdamW(groups, betas=betas, fused=True)
    return torch.optim.SGD(
        groups,
        momentum=config.momentum,
        dampening=config.dampening,
        nesterov=config.nesterov,
        fused=True,
    )


class Optimizer:
    """The optimiser. Each rank of `zero_group` updates a share, and holds that share's state.

    torch's ZeroRedundancyOptimizer would leave Lookahead's slow weights whole on every rank.
    """

    def __init__(
        self,
        network: nn.Module,
        config: OptimizerConfig,
        total_updates: int,
        hardware: Hardware,
        zero_group: World = SINGLE_PROCESS,
    ) -> None:
        # Batch norm undoes the scale of the weights before it, so such backbones bear higher rates.
        buffers = (name for name, _ in network.named_buffers() if name.startswith("visual."))
        if config.transformer_lr and not any(name.endswith("running_mean") for name in buffers):
            config = config.model_copy(update={"backbone_lr": config.transformer_lr})
        self._config, self._total_updates, self._zero_group = config, total_updates, zero_group
        groups = parameter_groups(network, config)
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in network.named_parameters()}
        self._named = {names[parameter]: parameter for parameter in self._parameters}
        self._shares = _shared_out(self._named, zero_group.world_size)
        self._local = self._shares[zero_group.rank]
        is_muon = config.name == "muon"
        self._by_muon = hidden_weights(network, config.muon_max_side) if is_muon else set()
        self._inner = _inner_optimizer(groups, config, self._by_muon, hardware.precision)
        decay = config.average_decay
        self.ema = EMA(network, decay) if decay else None
        self._scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        if self._scaler.is_enabled() and config.name == "sgd" and config.momentum:
            # If the first update overflows, fused SGD leaves these uninitialised.
            for parameter in self._local.values():
                self._inner.state[parameter][_MOMENTUM] = torch.zeros_like(parameter)
        self._lookahead = (
            Lookahead(self._local, config.lookahead) if config.lookahead.enabled else None
        )
        self.updates_done = 0
        self.rates: dict[str, float] = {}
        """The learning rates of the latest update."""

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
        for name in self._named.keys() - self._local.keys():
            self._named[name].grad = None
        self._scaler.step(self._inner)
        self._scaler.update()
        self._inner.zero_grad()

        self.updates_done += 1
        if self._lookahead:
            self._lookahead.after_update(self.updates_done)
        for number, share in enumerate(self._shares) if self._zero_group.world_size > 1 else ():
            broadcast(number, list(share.values()))
        if self.ema:
            self.ema.after_update(self.updates_done)
        return norm

    def state(self, copy: bool = True) -> dict[str, Tensor]:
        """The state by keys such as `PART/PARAMETER`, which fit any grouping or sharding.

        All ranks that share it must ask, and the first gets it whole.
        """
        found: dict[str, Tensor] = {}
        for name, parameter in self._local.items():
            parts = dict(self._inner.state.get(parameter, {}))
            parts |= {_SLOW: self._lookahead.slow[name]} if self._lookahead else {}
            found |= {f"{part}/{name}": v for part, v in parts.items() if v is not None}
        state = {_UPDATES: torch.tensor(self.updates_done)}
        if scaler := self._scaler.state_dict():
            state |= {f"scaler/{key}": torch.tensor(scaler[key]) for key in _SCALER}
        if self.ema:
            state |= on_host({f"{_AVERAGE}/{k}": v for k, v in self.ema.values.items()}, copy)
        for share in gather(on_host(found, copy), self._zero_group):
            state |= share
        return state

    def load(self, state: Mapping[str, Tensor]) -> None:
        inner = {name: self._parts_of(parameter) for name, parameter in self._named.items()}
        # A parameter that the network never uses has no state.
        used = [n for n in inner if any(f"{part}/{n}" in state for part in inner[n])]
        wanted = {_UPDATES, *(f"{part}/{name}" for name in used or inner for part in inner[name])}
        wanted |= {f"{_SLOW}/{name}" for name in self._named if self._lookahead}
        if odd := wanted ^ {
            key for key in state if not key.startswith(("scaler/", f"{_AVERAGE}/"))
        }:
            raise CapsightError(
                f"The stored optimiser state does not fit this optimiser, as in {min(odd)}. "
                "Use the earlier run's optimizer.name and lookahead, or unset start_from.optimizer."
            )
        self.updates_done = int(state[_UPDATES])
        if (scaler := self._scaler.state_dict()) and "scaler/scale" in state:
            stored_scaler = {key: state[f"scaler/{key}"].item() for key in _SCALER}
            self._scaler.load_state_dict(scaler | stored_scaler)
        for name, value in self.ema.values.items() if self.ema else ():
            value.copy_(state.get(f"{_AVERAGE}/{name}", value))
        for name, parameter in self._local.items():
            if self._lookahead:
                self._lookahead.slow[name].copy_(state[f"{_SLOW}/{name}"])
            for part in (part for part in inner[name] if f"{part}/{name}" in state):
                stored = state[f"{part}/{name}"]
                # Fused updates need the parameter's own memory layout.
                like = stored.to(parameter.device) if part == "step" else parameter
                self._inner.state[parameter][part] = torch.empty_like(like).copy_(stored)

    def _parts_of(self, parameter: Tensor) -> list[str]:
        if self._config.name == "sgd":
            return [_MOMENTUM] if self._config.momentum else []
        return [_MOMENTUM] if parameter in self._by_muon else ["step", "exp_avg", "exp_avg_sq"]
