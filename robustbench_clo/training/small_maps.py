"""Trains convolutions on feature maps that are smaller than their kernels, as the late layers behind a slice have.

Most of such a kernel meets only padding, and a CPU's backward pass takes tens of times too long. The same
function is a small matrix product.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_clo.core.types import Size


class SmallMapsAsProducts(TorchFunctionMode):
    """Inside the block, a 2D convolution runs as a matrix product if its map has fewer cells than its kernel.

    So does one that is a dense layer, as in VGG's head.
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # Layers pass all seven arguments by position, with a pair for each side.
        if func is F.conv2d and len(args) == 7 and all(isinstance(pair, tuple) for pair in args[3:6]):
            maps, kernel, bias, _, padding, dilation, groups = args
            if maps.shape[1:] == kernel.shape[1:] and (padding, dilation, groups) == ((0, 0), (1, 1), 1):
                return F.linear(maps.movedim(1, 3).flatten(1), kernel.movedim(1, 3).flatten(1), bias)[..., None, None]
            if maps.ndim == 4 and maps.shape[2:].numel() < kernel.shape[2:].numel():
                return _as_product(*args)
        return func(*args, **kwargs or {})


def _as_product(
    maps: Tensor, kernel: Tensor, bias: Tensor | None, stride: Size, padding: Size, dilation: Size, groups: int
) -> Tensor:
    taps = _taps(maps.shape[2:], kernel.shape[2:], stride, padding, dilation).to(kernel)
    count, channels = len(maps), len(kernel)
    # The matrix of a group has a row for each output channel and cell, and a column for each input cell and channel.
    matrix = torch.bmm(taps.flatten(0, 2).expand(channels, -1, -1), kernel.flatten(2).mT)
    inputs = maps.unflatten(1, (groups, -1)).permute(1, 0, 3, 4, 2).flatten(2).contiguous()
    outputs = torch.bmm(inputs, matrix.view(groups, -1, inputs.shape[2]).mT)
    outputs = outputs.transpose(0, 1).reshape(count, channels, *taps.shape[:2])
    outputs = outputs if bias is None else outputs + bias.to(outputs.dtype)[:, None, None]
    return outputs.contiguous(memory_format=torch.contiguous_format if maps.is_contiguous() else torch.channels_last)


@cache
def _taps(size: Size, kernel: Size, stride: Size, padding: Size, dilation: Size) -> Tensor:
    """Ones where a kernel's cell joins an input cell to an output cell, as [height, width, inputs, kernel cells]."""
    cells, taps = (torch.eye(height * width).view(-1, 1, height, width) for height, width in (size, kernel))
    return F.conv2d(cells, taps, None, stride, padding, dilation).permute(2, 3, 0, 1).contiguous()
