"""The optimiser and its schedule."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from capsight.config.base import Count, Section, setting

Positive = Annotated[float, Field(gt=0)]


class LookaheadConfig(Section):
    enabled: bool = setting(True, "use the Lookahead optimiser")
    alpha: float = setting(0.5, "how far the slow weights move to the fast ones", gt=0, le=1)
    steps: Count = setting(5, "steps between those moves")


class ScheduleConfig(Section):
    name: Literal["cosine", "linear", "multistep", "none"] = setting(
        "cosine", "cosine, linear, multistep or none"
    )
    warmup_steps: int = setting(100, "steps of linear warm-up", ge=0)
    warmup_epochs: Positive | None = setting(None, "the same in epochs")
    max_lr: Positive | None = setting(None, "warm up from lr to this, instead of from 0 to lr")
    milestones: tuple[Count, ...] = setting((), "multistep: steps at which the rate drops")
    drop_epochs: tuple[Positive, ...] = setting((), "the same in epochs")
    drop_every_epochs: Positive | None = setting(None, "or drop it at this interval")
    gamma: float = setting(0.1, "factor of each drop", gt=0)

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("warmup_epochs and warmup_steps are both set. Set warmup_steps to 0")
        if self.max_lr and not (self.warmup_epochs or self.warmup_steps):
            raise ValueError("max_lr is the end of a warm-up. Set warmup_epochs or warmup_steps")
        if (self.drop_epochs or self.drop_every_epochs) and self.name != "multistep":
            raise ValueError("only multistep drops. Empty drop_epochs and drop_every_epochs")
        return self


class OptimizerConfig(Section):
    name: Literal["sgd", "adamw", "muon"] = setting("adamw", "sgd, adamw or muon")
    backbone_lr: Annotated[float, Field(ge=0)] | None = setting(
        0.002, "learning rate of the backbone; null: lr"
    )
    transformer_lr: Positive | None = setting(
        None, "replaces backbone_lr for a backbone without batch norm"
    )
    lr: float = setting(0.003, "learning rate of everything but the backbone", ge=0)
    momentum: float = setting(0.9, "SGD's momentum, and AdamW's beta1", ge=0, lt=1)
    dampening: float = setting(0.0, "SGD only", ge=0, lt=1)
    nesterov: bool = setting(False, "SGD only")
    beta2: float = setting(0.999, "AdamW only", ge=0, lt=1)
    muon_max_side: Count | None = setting(None, "Muon only: larger matrices use AdamW")
    weight_decay: float = setting(0.05, "weight decay", ge=0)
    no_decay: str = setting(
        r".*textual.(embedding|transformer).*(norm.*|bias)",
        "regex of parameter names without decay",
    )
    double_rate: str = setting("", "regex of parameter names with twice the rate")
    clip_norm: float | None = setting(10.0, "gradient clipping, by norm; null: none", gt=0)
    average_decay: float | None = setting(
        None, "decay of an EMA of the weights, which becomes the model", gt=0, lt=1
    )
    lookahead: LookaheadConfig = setting(LookaheadConfig(), "Lookahead (Zhang et al., 2019)")
    schedule: ScheduleConfig = setting(ScheduleConfig(), "the learning-rate schedule")

    @field_validator("no_decay", "double_rate")
    @classmethod
    def _is_a_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"this is not a regular expression ({error})") from error
        return pattern

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        if (self.nesterov or self.dampening) and (self.name != "sgd" or not self.momentum):
            raise ValueError("nesterov and dampening need sgd with momentum. Turn them off")
        if self.nesterov and self.dampening:
            raise ValueError("Nesterov momentum has no dampening. Set nesterov to false")
        if self.muon_max_side and self.name != "muon":
            raise ValueError("muon_max_side needs muon. Set it to null")
        if self.schedule.max_lr and not self.lr:
            raise ValueError("schedule.max_lr scales the rates by max_lr / lr. Set lr above 0")
        return self
