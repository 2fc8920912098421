"""Any timm model as a backbone. A transformer's patch tokens are laid out as a feature map."""

import math
from typing import Any

from torch import Tensor, nn

from capsight.errors import CapsightError
from capsight.models.backbones.catalog import TIMM_PREFIX, import_timm


def timm_description(name: str) -> dict[str, Any]:
    """timm's own record of a model: input size, pixel statistics, the classifier's name."""
    description = import_timm().get_pretrained_cfg(name.removeprefix(TIMM_PREFIX))
    return (description or import_timm().models.PretrainedCfg()).to_dict()


class TimmBackbone(nn.Module):
    def __init__(self, name: str, image_size: int, pretrained: bool = False) -> None:
        super().__init__()
        self.image_size, self.description = image_size, timm_description(name)
        sized = {"img_size": image_size} if self.description["fixed_input_size"] else {}
        try:
            self.model = import_timm().create_model(
                name.removeprefix(TIMM_PREFIX), pretrained=pretrained, num_classes=0, **sized
            )
        except (AssertionError, TypeError) as error:
            raise CapsightError(
                f"images.resolution is {image_size}, which {name} cannot take ({error}). "
                f"Try {self.description['input_size'][-1]}."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        features = self.model.forward_features(images)
        if features.ndim == 4:
            channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
            return features.permute(0, 3, 1, 2) if channels_last else features
        # Class, distillation and register tokens come before the square of patches.
        prefix = getattr(self.model, "num_prefix_tokens", 0)
        side = math.isqrt(int(features.shape[1]) - prefix)
        return features[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
