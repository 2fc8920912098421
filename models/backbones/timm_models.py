"""Any timm model as a backbone. A transformer's patch tokens are laid out as a feature map."""

import math
from pathlib import Path
from typing import Any, Self

import timm
from torch import Tensor, nn

from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError, suggestion
from capsight.models.backbones.base import Features, PixelStatistics, PoolingBackbone, State, View
from capsight.models.published.sources import BACKBONE, WeightsSource

TIMM_PREFIX = "timm/"


def _description(name: str) -> dict[str, Any]:
    """timm's own record of a model: input size, pixel statistics, the classifier's name."""
    description = timm.get_pretrained_cfg(name.removeprefix(TIMM_PREFIX))
    return (description or timm.models.PretrainedCfg()).to_dict()


def _weights_in(folder: Path) -> Path:
    safe = folder / "model.safetensors"
    return next((path for path in (safe, folder / "pytorch_model.bin") if path.exists()), safe)


class TimmBackbone(PoolingBackbone):
    library = "timm"
    has_unused_weights = True  # Some keep parts of their head.

    def __init__(self, name: str, image_size: int, **weights: Any) -> None:
        super().__init__()
        description = _description(name)
        self.published_statistics = PixelStatistics(
            tuple(description["mean"]), tuple(description["std"])
        )
        size, squash = description["input_size"][-1], description["crop_mode"] == "squash"
        resize_to = math.floor(size / description["crop_pct"])
        self.published_view = View(size, resize_to, description["interpolation"], squash)
        sized = {"img_size": image_size} if description["fixed_input_size"] else {}
        try:
            self.model = timm.create_model(
                name.removeprefix(TIMM_PREFIX), num_classes=0, **sized, **weights
            )
        except (AssertionError, TypeError) as error:
            raise CapsightError(
                f"images.resolution is {image_size}, which {name} cannot take ({error}). "
                f"Try {self.published_size(name)}."
            ) from error

    @classmethod
    def check(cls, config: BackboneConfig) -> None:
        known = [TIMM_PREFIX + n for n in (*timm.list_models(), *timm.list_pretrained())]
        if config.name not in known:
            hint = suggestion(config.name, known)
            raise CapsightError(f"model.backbone.name: there is no backbone {config.name}. {hint}")

    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> Self:
        return cls(config.name, image_size)

    @classmethod
    def published(cls, config: BackboneConfig, image_size: int) -> Self:
        source, place = WeightsSource(BACKBONE, config), {}
        if source.folder:
            place = {"file": str(_weights_in(source.folder))}
        elif config.revision:
            place = {"hf_hub_id": f"{source.repository}@{config.revision}"}
        return cls(config.name, image_size, pretrained=True, pretrained_cfg_overlay=place)

    @classmethod
    def without_classifier(cls, name: str, state: State) -> State:
        parts = _description(name)["classifier"] or ()
        dropped = tuple(f"{part}." for part in ((parts,) if isinstance(parts, str) else parts))
        return {key: tensor for key, tensor in state.items() if not key.startswith(dropped)}

    @classmethod
    def published_size(cls, name: str) -> int:
        return _description(name)["input_size"][-1]

    @property
    def library_module(self) -> nn.Module:
        return self.model

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        maps = self.model.forward_intermediates(images, intermediates_only=True)
        return list({found.shape[2:]: found for found in maps}.values())

    def map_and_pooled(self, images: Tensor) -> Features:
        features = self.model.forward_features(images)
        if not self.pools_itself:
            return Features.averaged(self._as_map(features))
        return Features(self._as_map(features), self.model.forward_head(features).float())

    def _as_map(self, features: Tensor) -> Tensor:
        if features.ndim == 4:
            channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
            return features.permute(0, 3, 1, 2) if channels_last else features
        # Class, distillation and register tokens come before the square of patches.
        prefix = getattr(self.model, "num_prefix_tokens", 0)
        side = math.isqrt(int(features.shape[1]) - prefix)
        return features[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
