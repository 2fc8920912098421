"""The image and text towers: where their weights come from, and how much of them is trained."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capsight.config.base import Count, PluginSettings, Section, Text, setting, with_plugin_settings
from capsight.plugins import BACKBONES

RESNET_FAMILY = ("cifar_resnet", "imagenet_resnet")
FROM_SCRATCH, PAIRED = "own", "paired"
PINS = {"revision": None, "folder": None, "sha256": None}
"""The keys that say which weights a name means, unset."""
FULLY_TRAINED = {"frozen": False, "trained_blocks": None, "lora_rank": None}


def backbone_family(name: str) -> str:
    """A backbone's registry entry. Unknown names are torchvision's, or with a slash the hub's."""
    family, slash, _ = name.partition("/")
    return family if family in BACKBONES else "hf" if slash else "torchvision"


class TowerConfig(Section):
    name: str
    frozen: bool = setting(False, "train none of it, and freeze its batch norm")
    trained_blocks: Count | None = setting(None, "train only its last so many blocks")
    lora_rank: Count | None = setting(None, "train LoRA adapters of this rank instead")
    revision: Text | None = setting(None, "commit of the weights on the Hugging Face Hub")
    folder: Text | None = setting(None, "load the weights from this folder instead")
    sha256: Text | None = setting(None, "digest of that folder")

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        if self.frozen and self.is_partly_trained:
            raise ValueError("a frozen tower trains no blocks and no LoRA. Set frozen to false")
        if self.revision and self.folder:
            raise ValueError("revision is for the hub, and folder replaces the hub. Unset one")
        return self

    @property
    def is_partly_trained(self) -> bool:
        return bool(self.trained_blocks or self.lora_rank)

    @property
    def source(self) -> str:
        """The weights, for people."""
        if self.folder:
            return f"{self.name} from {self.folder}, sha256 {self.sha256}"
        return f"{self.name}@{self.revision}" if self.revision else self.name


class BackboneConfig(TowerConfig):
    name: str = setting("resnet18", "a torchvision CNN, timm/NAME, or OWNER/MODEL on Hugging Face")
    depth: Count | None = setting(None, "layers of cifar_resnet or imagenet_resnet")
    shortcut: Literal["A", "B", "C"] | None = setting(None, "their shortcut type: A, B or C")
    pretrained: bool = setting(False, "start from published weights")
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


class TextTowerConfig(TowerConfig):
    name: Text = setting(
        FROM_SCRATCH, "own (trained here), paired (the backbone's), or OWNER/MODEL"
    )

    @model_validator(mode="after")
    def _has_weights_to_keep(self) -> Self:
        if self.name == FROM_SCRATCH and (self.frozen or self.is_partly_trained):
            raise ValueError(
                "the text tower `own` starts from random weights, so all of it is trained. "
                "Unset frozen, trained_blocks and lora_rank"
            )
        if not self.is_named and (self.revision or self.folder or self.sha256):
            raise ValueError(
                f"`{self.name}` has no weights of its own to pin. Unset {', '.join(PINS)}"
            )
        return self

    @property
    def is_named(self) -> bool:
        """Whether the tower is published apart from the backbone."""
        return self.name not in (FROM_SCRATCH, PAIRED)
