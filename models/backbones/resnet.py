"""ResNets of any depth, with He et al.'s three kinds of shortcut."""

from collections import OrderedDict
from typing import Self

from torch import Tensor, nn
from torch.nn.functional import pad
from torchvision.models.resnet import BasicBlock, Bottleneck

from capsight.config.sections.towers import BackboneConfig
from capsight.models.backbones.base import SequentialBackbone

_IMAGENET_STAGES = {
    18: (BasicBlock, (2, 2, 2, 2)),
    34: (BasicBlock, (3, 4, 6, 3)),
    50: (Bottleneck, (3, 4, 6, 3)),
    101: (Bottleneck, (3, 4, 23, 3)),
    152: (Bottleneck, (3, 8, 36, 3)),
    200: (Bottleneck, (3, 24, 36, 3)),
}


class _SubsampleAndPad(nn.Module):
    def __init__(self, stride: int, extra_channels: int) -> None:
        super().__init__()
        self.stride, self.extra_channels = stride, extra_channels

    def forward(self, features: Tensor) -> Tensor:
        subsampled = features[:, :, :: self.stride, :: self.stride]
        return pad(subsampled, (0, 0, 0, 0, 0, self.extra_channels))


def _shortcut(kind: str, inputs: int, outputs: int, stride: int) -> nn.Module | None:
    if kind != "C" and (inputs, stride) == (outputs, 1):
        return None
    if kind == "A":
        return _SubsampleAndPad(stride, outputs - inputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


class ResNet(SequentialBackbone):
    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> Self:
        """Uses torchvision's parameter names, so that with shortcut B the weights fit both."""
        is_small = config.name == "cifar_resnet"
        if is_small:
            block, counts = BasicBlock, (((config.depth or 20) - 2) // 6,) * 3
        else:
            block, counts = _IMAGENET_STAGES[config.depth or 50]  # type: ignore[assignment]
        width = channels = 16 if is_small else 64
        kernel, stride = (3, 1) if is_small else (7, 2)
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, width, kernel, stride, kernel // 2, bias=False),
            bn1=nn.BatchNorm2d(width),
            relu=nn.ReLU(inplace=True),
        )
        if not is_small:
            layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
        for stage, count in enumerate(counts):
            blocks = nn.Sequential()
            for place in range(count):
                stride, planes = 2 if stage and not place else 1, width * 2**stage
                shortcut = _shortcut(
                    config.shortcut or "A", channels, planes * block.expansion, stride
                )
                blocks.append(block(channels, planes, stride, shortcut))
                channels = planes * block.expansion
            layers[f"layer{stage + 1}"] = blocks
        backbone = cls(layers)
        for module in backbone.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, block):
                # Residual branches start at zero, as in the other ResNets here.
                nn.init.zeros_(getattr(module, "bn3", module.bn2).weight)
        return backbone


class NarrowResNet(SequentialBackbone):
    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> Self:
        """Three stages of one block, and a stride of 16: for small images on a few cores."""
        channels = 16
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, channels, 5, stride=2, padding=2, bias=False),
            bn1=nn.BatchNorm2d(channels),
            relu=nn.ReLU(inplace=True),
        )
        for stage, width in enumerate((32, 48, 64), start=1):
            shortcut = nn.Sequential(
                nn.Conv2d(channels, width, 1, stride=2, bias=False), nn.BatchNorm2d(width)
            )
            layers[f"layer{stage}"] = nn.Sequential(BasicBlock(channels, width, 2, shortcut))
            channels = width
        return cls(layers)
