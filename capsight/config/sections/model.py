"""The backbone, the objective and its head."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capsight.config.base import (
    Count,
    PluginSettings,
    Section,
    Share,
    setting,
    with_plugin_settings,
)
from capsight.config.sections.towers import BackboneConfig, TextTowerConfig
from capsight.plugins import OBJECTIVES


class ClassifierConfig(Section):
    hidden: int = setting(0, "width of a hidden layer; 0: none", ge=0)
    dropout: float = setting(0.0, "dropout before each layer", ge=0, lt=1)


class HeadConfig(Section):
    layers: Count = setting(1, "transformer layers")
    width: Count = setting(192, "hidden size")
    heads: Count = setting(6, "attention heads; must divide the width")
    feedforward: Count = setting(512, "size of the feed-forward layer")
    norm: Literal["post", "pre"] = setting(
        "post", "layer norm after (post) or before (pre) each block"
    )
    dropout: float = setting(0.1, "dropout probability", ge=0, lt=1)
    init_std: float = setting(0.07, "of the initial weights; about 1 / sqrt(width)", gt=0)

    grid: Count | None = setting(
        None, "pool the feature map to this many cells a side; null: keep it"
    )

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


class MaskingConfig(Section):
    proportion: float = setting(0.15, "share of tokens to predict", gt=0, le=1)
    mask_probability: Share = setting(0.85, "share of those that are masked")
    replace_probability: Share = setting(0.1, "share of those that become a random token")

    @model_validator(mode="after")
    def _probabilities_fit(self) -> Self:
        if self.mask_probability + self.replace_probability > 1 + 1e-9:
            raise ValueError("mask_probability and replace_probability must add up to 1 or less")
        return self


class ContrastiveConfig(Section):
    loss: Literal["softmax", "sigmoid"] = setting("softmax", "softmax (CLIP) or sigmoid (SigLIP)")
    weight: float = setting(1.0, "weight of this loss beside the captioning loss", gt=0)
    width: Count = setting(512, "embedding size; a published pair keeps its own")
    hidden: int = setting(0, "width of an MLP beside each projection; 0: none", ge=0)
    dropout: float = setting(0.0, "dropout in the projections", ge=0, lt=1)
    temperature: float = setting(0.07, "initial temperature; a published pair keeps its own", gt=0)
    text_tower: TextTowerConfig = setting(TextTowerConfig(), "the text encoder")


class ModelConfig(Section):
    objective: str = setting(
        "bicaptioning", "bicaptioning, captioning, contrastive, masked_lm, classification, ..."
    )
    label_smoothing: float = setting(0.0, "applies in training only", ge=0, lt=1)
    backbone: BackboneConfig = setting(BackboneConfig(), "the image encoder")
    head: HeadConfig = setting(HeadConfig(), "the text transformer")
    masking: MaskingConfig = setting(MaskingConfig(), "for the objective masked_lm")
    classifier: ClassifierConfig = setting(ClassifierConfig(), "for the classification objectives")
    contrastive: ContrastiveConfig = setting(ContrastiveConfig(), "for the contrastive objectives")
    settings: PluginSettings = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _with_settings(cls, given: Any) -> Any:
        default = cls.model_fields["objective"].default
        name = given.get("objective", default) if isinstance(given, dict) else None
        return with_plugin_settings(given, OBJECTIVES, name)

    @property
    def is_default_objective(self) -> bool:
        """Whether the objective is the default, which checks need not import, nor torch with it."""
        return self.objective == ModelConfig.model_fields["objective"].default

    @property
    def needs_vocabulary(self) -> bool:
        return self.is_default_objective or OBJECTIVES.load(self.objective).needs_vocabulary(self)
