"""Converts a 2D convolutional network to its 3D counterpart, whatever its architecture.

A volume goes through the network as a batch of its slices. Batch norm then spans the volume, as its 3D form does,
and pooling, other norms and the head act on each slice. Only the convolutions have to change.
"""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
lazy from timm import layers

from robustbench_clo.core.errors import SHAPE_ERRORS, CloBenchError
from robustbench_clo.core.hooks import hooked
from robustbench_clo.core.types import Size
from robustbench_clo.models.modes import dry_run
from robustbench_clo.models.strides import StrideAdapted, layer_name

TIMM_CONVOLUTIONS = "Conv2dSame", "StdConv2d", "StdConv2dSame", "ScaledStdConv2d", "ScaledStdConv2dSame"
PHOTO_SIDE = 224
"""It decides which convolutions get a depth, so stored models depend on it."""


class DepthConv(nn.Module):
    """A 3D convolution with depth stride 1, as a sum of shifted 2D ones: depthwise Conv3d is many times slower.

    The centre tap is the 2D layer itself. The others start at zero, and are plain even where it standardises its
    weights, which would blow their first small update up to full size.
    """

    def __init__(self, centre: nn.Conv2d, depth: int, slices: int) -> None:
        super().__init__()
        self.centre, self.slices = centre, slices
        self.shifts = [shift for shift in range(-((depth - 1) // 2), depth // 2 + 1) if shift]
        self.sides = nn.ModuleList(_zero_tap(centre) for _ in self.shifts)

    def forward(self, maps: Tensor) -> Tensor:
        total: Tensor = self.centre(maps).unflatten(0, (-1, self.slices))
        for shift, tap in zip(self.shifts, self.sides, strict=True):
            length, values = self.slices - abs(shift), tap(maps).unflatten(0, (-1, self.slices))
            total.narrow(1, max(0, -shift), length).add_(values.narrow(1, max(0, shift), length))
        return total.flatten(0, 1)

    def extra_repr(self) -> str:
        return f"slices={self.slices}"


def _zero_tap(centre: nn.Conv2d) -> nn.Conv2d:
    geometry: dict[str, Any] = {
        name: getattr(centre, name)
        for name in ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    }
    with torch.device("meta"):
        if isinstance(centre, layers.Conv2dSame) or getattr(centre, "same_pad", False):
            tap: nn.Conv2d = layers.Conv2dSame(**geometry, bias=False)
        else:
            tap = nn.Conv2d(**geometry, bias=False, padding_mode=centre.padding_mode)
    tap.weight = nn.Parameter(torch.zeros_like(centre.weight), centre.weight.requires_grad)
    return tap.train(centre.training)


def to_3d(network: nn.Module, slice_size: Size, slices: int, depth: int = 3) -> nn.Module:
    """The counterpart, from volumes as [n × slices, 3, height, width] to logits [n × slices, classes]."""
    if not 1 <= depth <= slices:
        raise CloBenchError(f"depth={depth} is out of range: give 1 to {slices}, the number of slices.")
    if depth == 1:
        return StrideAdapted(network, slice_size)
    network = copy.deepcopy(network)
    replacements = {layer: DepthConv(layer, depth, slices) for layer in spatial_convolutions(network)}
    adapted = StrideAdapted(network, slice_size)
    for name, layer in list(adapted.named_modules(remove_duplicate=False)):
        if isinstance(layer, nn.Conv2d) and layer in replacements:
            adapted.set_submodule(name, replacements[layer])
    return adapted


def spatial_convolutions(network: nn.Module) -> list[nn.Conv2d]:
    """Those that get a depth. One that reduces a photo's maps to a point is a dense layer, as in a head or a gate."""
    _require_convertible(network)
    dense = set()

    def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.shape[2:] == (1, 1):
            dense.add(layer)

    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    # A head for one fixed size fails only after the convolutions have run.
    with hooked(convolutions, after=watch), dry_run(network) as device, suppress(*SHAPE_ERRORS):
        network(torch.zeros(1, 3, PHOTO_SIDE, PHOTO_SIDE, device=device))
    return [layer for layer in convolutions if layer not in dense]


def _require_convertible(network: nn.Module) -> None:
    convolutions = nn.Conv2d, *(getattr(layers, name) for name in TIMM_CONVOLUTIONS)
    hint = "Choose a convolutional network, or depth=1, which runs any network on each slice alone."
    for name, layer in network.named_modules():
        known = type(layer) in convolutions or isinstance(layer, nn.Linear)
        # A kernel, or a table of positions. Scales for each channel need no depth.
        tables = [key for key, values in layer.named_parameters(recurse=False) if values.squeeze().ndim > 1]
        if not known and (tables or isinstance(layer, nn.Conv2d)):
            where = f"{name}.{tables[0]}".strip(".") if tables and any(layer.children()) else name
            raise CloBenchError(f"The layer {layer_name(where, layer)} has no 3D counterpart. {hint}")
    if not any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
        first = next((item for item in network.named_modules() if any(True for _ in item[1].parameters(False))), None)
        where = layer_name(*(first or ("", network)))
        raise CloBenchError(f"The layer {where} has no 3D counterpart, and the network has no convolution. {hint}")
