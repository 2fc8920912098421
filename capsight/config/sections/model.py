"""The backbone, the objective and its head."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capsight.config.base import Count, PluginSettings, Section, Share, with_plugin_settings
from capsight.plugins import BACKBONES, OBJECTIVES

RESNET_FAMILY = ("cifar_resnet", "imagenet_resnet")


def backbone_family(name: str) -> str:
    """Its entry in the registry: `NAME` or `NAME/MODEL`. Any other name is torchvision's."""
    family = name.partition("/")[0]
    return family if family in BACKBONES else "torchvision"


class BackboneConfig(Section):
    name: str = Field(
        default="resnet50", description="a torchvision CNN, timm/NAME, or one of capsight's own"
    )
    depth: Count | None = Field(default=None, description="of cifar_resnet or imagenet_resnet")
    shortcut: Literal["A", "B", "C"] | None = Field(
        default=None, description="of the same: A, B or C"
    )
    pretrained: bool = Field(default=False, description="start from the publisher's weights")
    frozen: bool = Field(default=False, description="batch norm too")
    settings: PluginSettings = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _with_settings(cls, given: Any) -> Any:
        name = given.get("name", "") if isinstance(given, dict) else ""
        return with_plugin_settings(given, BACKBONES, backbone_family(str(name)))

    @model_validator(mode="after")
    def _depth_exists(self) -> Self:
        depth = self.depth
        if (depth or self.shortcut) and self.name not in RESNET_FAMILY:
            raise ValueError(
                f"depth and shortcut are for {' and '.join(RESNET_FAMILY)}. Unset them"
            )
        if depth and self.name == "cifar_resnet" and (depth % 6 != 2 or depth < 8):
            raise ValueError(f"depth cannot be {depth}. It must be 6n + 2, such as 20 or 32")
        if depth and self.name == "imagenet_resnet" and depth not in (18, 34, 50, 101, 152, 200):
            raise ValueError(f"depth cannot be {depth}. Choose from: 18, 34, 50, 101, 152, 200")
        return self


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


class ModelConfig(Section):
    objective: str = Field(
        default="bicaptioning",
        description="or captioning, masked_lm, classification, token_ or multilabel_classification",
    )
    label_smoothing: float = Field(default=0.0, ge=0, lt=1, description="in training only")
    backbone: BackboneConfig = BackboneConfig()
    head: HeadConfig = HeadConfig()
    masking: MaskingConfig = MaskingConfig()
    classifier: ClassifierConfig = ClassifierConfig()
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
