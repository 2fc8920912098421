"""The backbone, the objective and its head."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capsight.config.base import Count, PluginSettings, Section, Share, with_plugin_settings
from capsight.config.sections.towers import BackboneConfig, TextTowerConfig
from capsight.plugins import OBJECTIVES


class ClassifierConfig(Section):
    hidden: int = Field(default=0, ge=0, description="width of a hidden layer; 0: none")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="dropout before each layer")


class HeadConfig(Section):
    layers: Count = Field(default=1, description="transformer layers")
    width: Count = Field(default=192, description="hidden size")
    heads: Count = Field(default=6, description="attention heads; must divide the width")
    feedforward: Count = Field(default=512, description="size of the feed-forward layer")
    norm: Literal["post", "pre"] = Field(
        default="post", description="layer norm after (post) or before (pre) each block"
    )
    dropout: float = Field(default=0.1, ge=0, lt=1, description="dropout probability")
    init_std: float = Field(
        default=0.07, gt=0, description="of the initial weights; about 1 / sqrt(width)"
    )

    grid: Count | None = Field(
        default=None, description="pool the feature map to this many cells a side; null: keep it"
    )

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


class MaskingConfig(Section):
    proportion: float = Field(default=0.15, gt=0, le=1, description="share of tokens to predict")
    mask_probability: Share = Field(default=0.85, description="share of those that are masked")
    replace_probability: Share = Field(
        default=0.1, description="share of those that become a random token"
    )

    @model_validator(mode="after")
    def _probabilities_fit(self) -> Self:
        if self.mask_probability + self.replace_probability > 1 + 1e-9:
            raise ValueError("mask_probability and replace_probability must add up to 1 or less")
        return self


class ContrastiveConfig(Section):
    loss: Literal["softmax", "sigmoid"] = Field(
        default="softmax", description="softmax (CLIP) or sigmoid (SigLIP)"
    )
    weight: float = Field(
        default=1.0, gt=0, description="weight of this loss beside the captioning loss"
    )
    width: Count = Field(default=512, description="embedding size; a published pair keeps its own")
    hidden: int = Field(
        default=0, ge=0, description="width of an MLP beside each projection; 0: none"
    )
    dropout: float = Field(default=0.0, ge=0, lt=1, description="dropout in the projections")
    temperature: float = Field(
        default=0.07, gt=0, description="initial temperature; a published pair keeps its own"
    )
    text_tower: TextTowerConfig = Field(default=TextTowerConfig(), description="the text encoder")


class ModelConfig(Section):
    objective: str = Field(
        default="bicaptioning",
        description="bicaptioning, captioning, contrastive, masked_lm, classification, ...",
    )
    label_smoothing: float = Field(default=0.0, ge=0, lt=1, description="applies in training only")
    backbone: BackboneConfig = Field(default=BackboneConfig(), description="the image encoder")
    head: HeadConfig = Field(default=HeadConfig(), description="the text transformer")
    masking: MaskingConfig = Field(
        default=MaskingConfig(), description="for the objective masked_lm"
    )
    classifier: ClassifierConfig = Field(
        default=ClassifierConfig(), description="for the classification objectives"
    )
    contrastive: ContrastiveConfig = Field(
        default=ContrastiveConfig(), description="for the contrastive objectives"
    )
    settings: PluginSettings = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _with_settings(cls, given: Any) -> Any:
        default = cls.model_fields["objective"].default
        name = given.get("objective", default) if isinstance(given, dict) else None
        return with_plugin_settings(given, OBJECTIVES, name)

    @property
    def is_default_objective(self) -> bool:
        """It suits any captions, so checks need not import it, and torch with it."""
        return self.objective == ModelConfig.model_fields["objective"].default

    @property
    def needs_vocabulary(self) -> bool:
        return self.is_default_objective or OBJECTIVES.load(self.objective).needs_vocabulary(self)
