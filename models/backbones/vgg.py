"""VGG with batch norm for 32-pixel images. Its dense layers are the classifier's."""

from collections import OrderedDict
from typing import Self

from torch import nn

from capsight.config.sections.towers import BackboneConfig
from capsight.models.backbones.base import SequentialBackbone

# Each block's channels, convolutions and dropout.
_BLOCKS = ((64, 2, 0.3), (128, 2, 0.4), (256, 3, 0.4), (512, 3, 0.4), (512, 3, 0.4))


class Vgg(SequentialBackbone):
    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> Self:
        blocks, channels = OrderedDict[str, nn.Module](), 3
        for number, (width, count, dropout) in enumerate(_BLOCKS, start=1):
            layers: list[nn.Module] = []
            for place in range(count):
                layers += [
                    nn.Conv2d(channels, width, 3, padding=1, bias=False),
                    nn.BatchNorm2d(width),
                ]
                layers += [nn.ReLU(inplace=True)]
                layers += [nn.Dropout(dropout) if place < count - 1 else nn.MaxPool2d(2)]
                channels = width
            blocks[f"block{number}"] = nn.Sequential(*layers)
        return cls(blocks)
