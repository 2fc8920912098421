"""A vision model of `transformers` as a backbone, or the image tower of a CLIP or a SigLIP."""

import inspect
import math
from pathlib import Path
from typing import Any, Self

from PIL import Image
from torch import Tensor, nn

from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError
from capsight.models.backbones.base import Features, PixelStatistics, PoolingBackbone, View
from capsight.models.published import transformers_models
from capsight.models.published.sources import WeightsSource
from capsight.models.published.transformers_models import Repository
from capsight.plugins import BACKBONES

_WARPS_FROM = 384
"""ConvNeXt's processor crops below this side, and squashes from it on."""


class HuggingFaceBackbone(PoolingBackbone):
    """A transformers model. Only its files give its shape, so it is loaded and never built.

    A subclass that is registered as a backbone under a `model_type` wraps the models of that type.
    """

    library = "transformers"
    has_unused_weights = True  # Such as a mask token.

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._can_stretch = (
            "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        )

    @classmethod
    def check(cls, config: BackboneConfig) -> None:
        """Checks nothing. Only the hub can tell, and it is asked when the weights are pinned."""

    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> Self:
        raise CapsightError(
            f"{config.name} is loaded from its own files. Start from it with `capsight init "
            "--preset adapt`; for weights in a folder, set model.backbone.folder."
        )

    @staticmethod
    def of(source: WeightsSource) -> type["HuggingFaceBackbone"]:
        """The class that fetches and describes this model."""
        with source.explained():
            return _wrapper(Repository.of(source).load("AutoConfig").model_type)

    @classmethod
    def fetched(cls, source: WeightsSource, with_weights: bool = True) -> Self:
        repository = Repository.of(source)
        with source.explained():
            model = repository.tower("vision", with_weights)
            # MAE drops and shuffles its patches.
            if model.main_input_name != "pixel_values" or hasattr(model.config, "mask_ratio"):
                raise CapsightError(
                    f"{source.key}.name: {source.tower.name} is a {model.config.model_type} model, "
                    "which is not an image encoder. Give one such as facebook/dinov2-small."
                )
            backbone = cls(model)
            backbone.published_view, backbone.published_statistics = cls.described(source)
        return backbone

    @staticmethod
    def described(source: WeightsSource) -> tuple[View, PixelStatistics]:
        """What its image processor does."""
        with source.explained():
            processor = Repository.of(source).load("AutoImageProcessor").to_dict()
            shorter = processor["size"].get("shortest_edge")
            size = resize_to = shorter or processor["size"]["height"]
            squash = not shorter
            if processor.get("do_center_crop"):
                size = processor["crop_size"]["height"]
            elif processor.get("crop_pct") and size < _WARPS_FROM:
                resize_to = int(size / processor["crop_pct"])
            elif processor.get("crop_pct"):
                squash = True
            interpolation = Image.Resampling(processor["resample"]).name.lower()
            statistics = PixelStatistics((0.0,) * 3, (1.0,) * 3)
            if processor.get("do_normalize"):
                statistics = PixelStatistics(
                    tuple(processor["image_mean"]), tuple(processor["image_std"])
                )
        return View(size, resize_to, interpolation, squash, floor_crop=True), statistics

    @staticmethod
    def processed(source: WeightsSource, image: Image.Image) -> Tensor:
        """An image, preprocessed by its own image processor."""
        with source.explained():
            processor = Repository.of(source).load("AutoImageProcessor")
            return processor(image, return_tensors="pt").pixel_values

    @staticmethod
    def load(folder: Path) -> "HuggingFaceBackbone":
        with transformers_models.stored(folder) as repository:
            model = repository.tower("vision", use_safetensors=True)
            return _wrapper(model.config.model_type)(model)

    def save(self, folder: Path) -> None:
        transformers_models.save(folder, self.model)

    def untrained(self) -> Self:
        return type(self)(transformers_models.with_random_weights(self.model))

    @property
    def library_module(self) -> nn.Module:
        return self.model

    def arguments_at(self, size: int) -> dict[str, bool]:
        is_stretched = self._can_stretch and size != self.model.config.image_size
        return {"interpolate_pos_encoding": True} if is_stretched else {}

    def map_and_pooled(self, images: Tensor) -> Features:
        output = self.model(images, **self.arguments_at(images.shape[-1]))
        hidden = output.last_hidden_state
        pooled = output.get("image_embeds", output.get("pooler_output"))
        if hidden.ndim == 4:
            return (
                Features.averaged(hidden)
                if pooled is None
                else Features(hidden, pooled.flatten(1).float())
            )
        # Class and register tokens come before the square of patches.
        side = min(math.isqrt(hidden.shape[1]), images.shape[-1] // self._patch_size)
        patches = hidden[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return Features(patches, (hidden[:, 0] if pooled is None else pooled).float())

    @property
    def _patch_size(self) -> int:
        size = getattr(self.model.config, "patch_size", 1)
        return size if isinstance(size, int) else 1


def _wrapper(model_type: str) -> type[HuggingFaceBackbone]:
    found = BACKBONES.load(model_type) if model_type in BACKBONES else HuggingFaceBackbone
    return found if issubclass(found, HuggingFaceBackbone) else HuggingFaceBackbone
