"""Wide 3x3 convolutions as one matrix product, for training on a CPU.

oneDNN's convolution copies the weights into its own layout and their gradient out of it. Where the
weights are many and the maps small, that takes longer than the arithmetic.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from capsight.models.cpu_kernels.onednn_linear import linear

_FEWEST_CHANNELS = 512


def is_wide_3x3(module: nn.Conv2d) -> bool:
    return (
        type(module) is nn.Conv2d
        and (module.kernel_size, module.padding) == ((3, 3), (1, 1))
        and (module.dilation, module.groups, module.padding_mode) == ((1, 1), 1, "zeros")
        and module.out_channels >= _FEWEST_CHANNELS
    )


def forward(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    (height, width), (down, across) = inputs.shape[2:], layer.stride
    padded = pad(inputs.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    taps = [
        padded[:, top : top + height : down, left : left + width : across]
        for top in range(3)
        for left in range(3)
    ]
    # Of channels-last weights, this is a view.
    kernels = layer.weight.permute(0, 2, 3, 1).flatten(1)
    return linear(torch.cat(taps, dim=3), kernels, layer.bias).permute(0, 3, 1, 2)
