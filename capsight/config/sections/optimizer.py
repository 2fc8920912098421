"""The optimiser and its schedule."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from capsight.config.base import Count, Section

Positive = Annotated[float, Field(gt=0)]


class LookaheadConfig(Section):
    enabled: bool = Field(default=True, description="use the Lookahead optimiser")
    alpha: float = Field(
        default=0.5, gt=0, le=1, description="how far the slow weights move to the fast ones"
    )
    steps: Count = Field(default=5, description="steps between those moves")


class ScheduleConfig(Section):
    name: Literal["cosine", "linear", "multistep", "none"] = Field(
        default="cosine", description="cosine, linear, multistep or none"
    )
    warmup_steps: int = Field(default=100, ge=0, description="steps of linear warm-up")
    warmup_epochs: Positive | None = Field(default=None, description="the same in epochs")
    max_lr: Positive | None = Field(
        default=None, description="warm up from lr to this, instead of from 0 to lr"
    )
    milestones: tuple[Count, ...] = Field(
        default=(), description="multistep: steps at which the rate drops"
    )
    drop_epochs: tuple[Positive, ...] = Field(default=(), description="the same in epochs")
    drop_every_epochs: Positive | None = Field(
        default=None, description="or drop it at this interval"
    )
    gamma: float = Field(default=0.1, gt=0, description="factor of each drop")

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
    name: Literal["sgd", "adamw", "muon"] = Field(default="adamw", description="sgd, adamw or muon")
    backbone_lr: Annotated[float, Field(ge=0)] | None = Field(
        default=0.002, description="learning rate of the backbone; null: lr"
    )
    transformer_lr: Positive | None = Field(
        default=None, description="replaces backbone_lr for a backbone without batch norm"
    )
    lr: float = Field(
        default=0.003, ge=0, description="learning rate of everything but the backbone"
    )
    momentum: float = Field(
        default=0.9, ge=0, lt=1, description="SGD's momentum, and AdamW's beta1"
    )
    dampening: float = Field(default=0.0, ge=0, lt=1, description="SGD only")
    nesterov: bool = Field(default=False, description="SGD only")
    beta2: float = Field(default=0.999, ge=0, lt=1, description="AdamW only")
    muon_max_side: Count | None = Field(
        default=None, description="Muon only: larger matrices use AdamW"
    )
    weight_decay: float = Field(default=0.05, ge=0, description="weight decay")
    no_decay: str = Field(
        default=r".*textual.(embedding|transformer).*(norm.*|bias)",
        description="regex of parameter names without decay",
    )
    double_rate: str = Field(default="", description="regex of parameter names with twice the rate")
    clip_norm: float | None = Field(
        default=10.0, gt=0, description="gradient clipping, by norm; null: none"
    )
    average_decay: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="decay of an EMA of the weights, which becomes the model",
    )
    lookahead: LookaheadConfig = Field(
        default=LookaheadConfig(), description="Lookahead (Zhang et al., 2019)"
    )
    schedule: ScheduleConfig = Field(
        default=ScheduleConfig(), description="the learning-rate schedule"
    )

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
