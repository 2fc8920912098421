"""3x3 convolutions in fewer multiplications (Lavin and Gray, 2016), for training on a CPU.

The CPU's own kernels run near its peak, so only less arithmetic is faster. Every part here is a
matrix product, and both gradients save as much as the output does.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# These round less than the usual 0, ±1, ±2.
_POINTS = (0, 1, -1, 2, -0.5)
_FEWEST_CHANNELS, _CHANNELS_PER_PIXEL, _FEWEST_ROWS = 64, 2.5, 32


def is_plain_3x3(module: nn.Conv2d) -> bool:
    return (
        type(module) is nn.Conv2d
        and (module.kernel_size, module.stride, module.padding) == ((3, 3), (1, 1), (1, 1))
        and (module.dilation, module.groups, module.padding_mode) == ((1, 1), 1, "zeros")
        and min(module.in_channels, module.out_channels) >= _FEWEST_CHANNELS
    )


def choose_tile(images: int, channels: int, height: int, width: int) -> int | None:
    """The tile size, or None where the transforms would cost more than they save.

    By shape and not by timing, since a resumed run must round as the first attempt did.
    """

    def tiles(side: int) -> int:
        return images * math.ceil(height / side) * math.ceil(width / side)

    side = min((2, 3, 4), key=lambda side: (tiles(side) + _FEWEST_ROWS) * (side + 2) ** 2)
    pays = channels >= _CHANNELS_PER_PIXEL * max(height, width) and tiles(side) >= _FEWEST_ROWS
    return side if pays else None


def forward(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    images, _, height, width = inputs.shape
    tile = choose_tile(images, min(layer.weight.shape[:2]), height, width)
    if tile is None:
        return nn.Conv2d.forward(layer, inputs)
    outputs = convolve(inputs, layer.weight, tile)
    return outputs if layer.bias is None else outputs + layer.bias[:, None, None]


def convolve(inputs: Tensor, weight: Tensor, tile: int) -> Tensor:
    """Computes `conv2d(inputs, weight, padding=1)`, and channels-last."""
    return _Convolution.apply(inputs, weight, tile)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, tile: int) -> Tensor:
        rows, columns = (_along(length, tile) for length in inputs.shape[2:])
        tiles = _to_tiles(inputs, rows.inputs, columns.inputs)
        taps = weight.permute(3, 2, 0, 1).reshape(9, -1)
        kernels = (_for_kernels(tile) @ taps).view(len(tiles), *weight.shape[:2])
        context.save_for_backward(tiles, kernels)
        context.axes, context.tile = (rows, columns), tile
        return _from_tiles(tiles @ kernels.mT, rows.outputs, columns.outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (tiles, kernels), (rows, columns) = context.saved_tensors, context.axes
        given = _to_tiles(gradients[0], rows.outputs, columns.outputs)
        taps = _for_kernels(context.tile).T @ (given.mT @ tiles).flatten(1)
        of_weight = taps.view(3, 3, *kernels.shape[1:]).permute(2, 3, 1, 0)
        return _from_tiles(given @ kernels, rows.inputs, columns.inputs), of_weight, None


def _to_tiles(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Rearranges to (points², tiles of all images, channels) with a single copy."""
    (points, _, height), width = rows.shape, columns.shape[2]
    grid = maps.permute(2, 3, 0, 1).reshape(height, width, -1)
    half = torch.bmm(columns.flatten(0, 1).expand(height, -1, -1), grid).view(height, points, -1)
    tiles = half.new_empty(points, points * rows.shape[1], half.shape[2])
    for point in range(points):
        torch.mm(rows.flatten(0, 1), half[:, point], out=tiles[point])
    return tiles.view(points**2, -1, maps.shape[1])


def _from_tiles(tiles: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The transpose of `_to_tiles`."""
    (points, down, height), (_, across, width), channels = rows.shape, columns.shape, tiles.shape[2]
    tiles = tiles.view(points, points * down, -1)
    half = tiles.new_empty(height, points, tiles.shape[2])
    for point in range(points):
        torch.mm(rows.flatten(0, 1).T, tiles[point], out=half[:, point])
    back = columns.flatten(0, 1).T.expand(height, -1, -1)
    grid = torch.bmm(back, half.view(height, points * across, -1)).view(height, width, -1, channels)
    return grid.permute(2, 3, 0, 1).clone(memory_format=torch.channels_last)


def _powers(points: int, count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points; the last is infinity."""
    return np.vstack([np.vander(_POINTS[: points - 1], count, increasing=True), np.eye(count)[-1:]])


@cache
def _for_kernels(tile: int) -> Tensor:
    return torch.from_numpy(np.kron(*[_powers(tile + 2, 3)] * 2)).float()


class _Axis(NamedTuple):
    """An axis's two transforms, each (points, tiles, length), with padding and overlap."""

    inputs: Tensor
    outputs: Tensor


@cache
def _along(length: int, tile: int) -> _Axis:
    points, tiles = tile + 2, math.ceil(length / tile)
    inputs, outputs = np.zeros((2, points, tiles, tiles * tile + 2))
    for number, start in enumerate(range(0, length, tile)):
        inputs[:, number, start : start + points] = np.linalg.inv(_powers(points, points)).T
        outputs[:, number, start : start + tile] = _powers(points, tile)
    unpadded = inputs[:, :, 1 : length + 1], outputs[:, :, :length]
    return _Axis(*(torch.from_numpy(matrix).float().contiguous() for matrix in unpadded))
