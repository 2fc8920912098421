"""The backbone, the objective and its head."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capsight.config.base import Count, PluginSettings, Section, Share, with_plugin_settings
from capsight.config.sections.towers import BackboneConfig, TextTowerConfig
from capsight.plugins import OBJECTIVES


class ClassifierConfig(Section):
    hidden: int = Field(default=0, ge=0, description="width of a dense layer before the output")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="before each of the two")


class HeadConfig(Section):
    layers: Count = 1
    width: Count = 2048
    heads: Count = Field(default=32, description="must divide the width")
    feedforward: Count = 8192
    norm: Literal["post", "pre"] = Field(default="post", description="post or pre")
    dropout: float = Field(default=0.1, ge=0, lt=1)
    init_std: float = Field(
        default=0.02, gt=0, description="a narrow head needs about 1 / sqrt(width)"
    )

    grid: Count | None = Field(
        default=None, description="average the feature map down to this side; null: as it is"
    )

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


class MaskingConfig(Section):
    proportion: float = Field(default=0.15, gt=0, le=1, description="of tokens, for masked_lm")
    mask_probability: Share = 0.85
    replace_probability: Share = 0.1

    @model_validator(mode="after")
    def _probabilities_fit(self) -> Self:
        if self.mask_probability + self.replace_probability > 1 + 1e-9:
            raise ValueError("mask_probability and replace_probability must add up to 1 or less")
        return self


class ContrastiveConfig(Section):
    loss: Literal["softmax", "sigmoid"] = Field(default="softmax", description="softmax or sigmoid")
    weight: float = Field(default=1.0, gt=0, description="of that loss, beside captioning's")
    width: Count = Field(default=512, description="of the embeddings; a pair keeps its own")
    hidden: int = Field(default=0, ge=0, description="width of an MLP beside each projection")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="in the projections")
    temperature: float = Field(default=0.07, gt=0, description="at first; a pair keeps its own")
    text_tower: TextTowerConfig = TextTowerConfig()


class ModelConfig(Section):
    objective: str = Field(
        default="bicaptioning",
        description="or captioning, contrastive, contrastive_captioning, masked_lm, "
        "classification, token_ or multilabel_classification",
    )
    label_smoothing: float = Field(default=0.0, ge=0, lt=1, description="in training only")
    backbone: BackboneConfig = BackboneConfig()
    head: HeadConfig = HeadConfig()
    masking: MaskingConfig = MaskingConfig()
    classifier: ClassifierConfig = ClassifierConfig()
    contrastive: ContrastiveConfig = ContrastiveConfig()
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
