"""torchvision's Faster R-CNN and Mask R-CNN, with a feature pyramid on any of our backbones."""

from collections import OrderedDict
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from capsight.config.sections.tasks import DetectionTask
from capsight.errors import CapsightError
from capsight.models.backbones.base import Backbone

_PROBE_SIDE, _FINEST_STRIDE, _LEVELS, _STRIDES_PER_ANCHOR = 128, 4, 4, 8


class Regions(NamedTuple):
    """Each image's `boxes`, `labels` and perhaps `masks`."""

    images: list[dict[str, Tensor]]

    @property
    def terms(self) -> int:
        return len(self.images)


class _Pyramid(nn.Module):
    def __init__(self, body: Backbone, channels: int) -> None:
        super().__init__()
        try:
            with torch.no_grad():
                maps = body.eval().stage_maps(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
        except (AttributeError, AssertionError, RuntimeError) as error:
            raise CapsightError(
                f"Detection needs feature maps at any image size, which this backbone lacks "
                f"({error}). Use a convolutional one."
            ) from error
        strides = [round(_PROBE_SIDE / found.shape[-1]) for found in maps]
        usable = [i for i, stride in enumerate(strides) if _FINEST_STRIDE <= stride < _PROBE_SIDE]
        if not usable:
            raise CapsightError("This backbone has no feature map to detect on. Use another.")
        self.body, self.out_channels, self.stages = body, channels, usable[:_LEVELS]
        self.strides = [strides[stage] for stage in self.stages]
        widths = [maps[stage].shape[1] for stage in self.stages]
        self.fpn = FeaturePyramidNetwork(widths, channels, LastLevelMaxPool())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.body.stage_maps(images)
        return self.fpn(OrderedDict((str(stage), maps[stage]) for stage in self.stages))


class _Anchors(AnchorGenerator):  # type: ignore[misc]
    """Anchors in fp32. torchvision's take the feature maps' dtype, and bf16 holds only 8 bits."""

    def set_cell_anchors(self, dtype: torch.dtype, device: torch.device) -> None:
        super().set_cell_anchors(torch.float, device)


def _in_fp32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """torchvision rounds the boxes to the dtype of the offsets that are applied to them."""
    return tuple(
        [level.float() for level in output] if isinstance(output, list) else output.float()
        for output in outputs
    )


def _anchors(strides: list[int]) -> AnchorGenerator:
    """32 to 512 pixels on the usual five levels; fewer levels share that range."""
    strides = [*strides, 2 * strides[-1]]
    scales = [2**octave for octave in range(max(1, 1 + _LEVELS + 1 - len(strides)))]
    sizes = tuple(tuple(_STRIDES_PER_ANCHOR * stride * s for s in scales) for stride in strides)
    return _Anchors(sizes, ((0.5, 1.0, 2.0),) * len(sizes))


class Detector(nn.Module):
    """Takes lists of normalised images, each (3, height, width)."""

    def __init__(
        self, backbone: Backbone, classes: int, config: DetectionTask, masks: bool, **limits: Any
    ) -> None:
        super().__init__()
        # First, and under this name, by which the optimiser knows a backbone.
        self.visual = nn.ModuleDict({"cnn": backbone.requires_grad_()})
        self._freeze_norm, width = config.freeze_norm, config.channels
        pyramid = _Pyramid(backbone, width)
        levels = [str(stage) for stage in pyramid.stages]
        parts: dict[str, Any] = {
            "rpn_anchor_generator": _anchors(pyramid.strides),
            "box_roi_pool": MultiScaleRoIAlign(levels, 7, 2),
            "box_head": TwoMLPHead(width * 7 * 7, 4 * width),
            "box_predictor": FastRCNNPredictor(4 * width, classes),
        }
        if masks:
            parts["mask_roi_pool"] = MultiScaleRoIAlign(levels, 14, 2)
            parts["mask_head"] = MaskRCNNHeads(width, (width,) * 4, 1)
            parts["mask_predictor"] = MaskRCNNPredictor(width, width, classes)
        self.rcnn = (MaskRCNN if masks else FasterRCNN)(
            pyramid,
            min_size=config.shorter_side,
            max_size=config.longest_side,
            image_mean=[0.0] * 3,
            image_std=[1.0] * 3,
            box_batch_size_per_image=config.regions,
            **parts,
            **limits,
        )
        for predictor in (self.rcnn.rpn.head, self.rcnn.roi_heads.box_predictor):
            predictor.register_forward_hook(_in_fp32)
        self.train()

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.visual["cnn"])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.visual.modules():
            if self._freeze_norm and isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, images: list[Tensor], regions: Regions) -> dict[str, Tensor]:
        """Sums over the images, as the trainer expects."""
        losses = self.rcnn(images, regions.images)
        return {name.removeprefix("loss_"): loss * len(images) for name, loss in losses.items()}

    def detect(self, image: Tensor) -> dict[str, Tensor]:
        """Detects in one image, since padding to a batch mate's size would change the result."""
        return self.rcnn([image])[0]
