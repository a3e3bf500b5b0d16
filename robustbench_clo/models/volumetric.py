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

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.hooks import hooked
from robustbench_clo.core.types import Size
from robustbench_clo.models.modes import dry_run
from robustbench_clo.models.strides import StrideAdapted, layer_name

TIMM_CONVOLUTIONS = "Conv2dSame", "StdConv2d", "StdConv2dSame", "ScaledStdConv2d", "ScaledStdConv2dSame"
PHOTO_SIDE = 224
"""The side of the test image that decides which convolutions become 3D. Stored models depend on it."""


class DepthConv(nn.Module):
    """A 3D convolution with depth stride 1, computed as a sum of shifted 2D ones, since depthwise Conv3d is slow.

    The kernel's centre plane is the 2D layer itself, and the other planes start at zero. They never standardise their
    weights, even if the centre does, since that would blow their first small update up to full size.
    """

    def __init__(self, centre: nn.Conv2d, depth: int, slices: int) -> None:
        super().__init__()
        self.centre, self.slices = centre, slices
        self.shifts = [shift for shift in range(-((depth - 1) // 2), depth // 2 + 1) if shift]
        self.sides = nn.ModuleList(_zero_plane(centre) for _ in self.shifts)

    def forward(self, maps: Tensor) -> Tensor:
        total: Tensor = self.centre(maps).unflatten(0, (-1, self.slices))
        for shift, plane in zip(self.shifts, self.sides, strict=True):
            length, values = self.slices - abs(shift), plane(maps).unflatten(0, (-1, self.slices))
            total.narrow(1, max(0, -shift), length).add_(values.narrow(1, max(0, shift), length))
        return total.flatten(0, 1)

    def extra_repr(self) -> str:
        return f"slices={self.slices}"


def _zero_plane(centre: nn.Conv2d) -> nn.Conv2d:
    names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"
    geometry: dict[str, Any] = {name: getattr(centre, name) for name in names}
    with torch.device("meta"):
        if isinstance(centre, layers.Conv2dSame) or getattr(centre, "same_pad", False):
            plane: nn.Conv2d = layers.Conv2dSame(**geometry, bias=False)
        else:
            plane = nn.Conv2d(**geometry, bias=False, padding_mode=centre.padding_mode)
    plane.weight = nn.Parameter(torch.zeros_like(centre.weight), centre.weight.requires_grad)
    return plane.train(centre.training)


def to_3d(network: nn.Module, slice_size: Size, slices: int, depth: int = 3) -> nn.Module:
    """Convert a 2D convolutional network to its 3D counterpart, whose kernels also span neighbouring slices.

    The new weights are zero, so the counterpart starts by treating each slice as the 2D network would.

    Args:
        network: The 2D network. It is copied, unless `depth` is 1.
        slice_size: The height and width of a slice. Layers are padded if the slices are too small for them.
        slices: The number of slices in a volume.
        depth: How many slices a kernel spans, from 1 to `slices`. With 1, any network runs on each slice alone.

    Returns:
        A module from volumes, as [n × slices, 3, height, width], to logits [n × slices, classes].

    Example:
        >>> import timm, torch
        >>> network = to_3d(timm.create_model("resnet18", num_classes=10), (8, 8), slices=16).eval()
        >>> volumes = torch.rand(2, 16, 3, 8, 8)
        >>> network(volumes.flatten(0, 1)).shape
        torch.Size([32, 10])
    """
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
    """The convolutions that become 3D. One whose output on a photo is 1×1 acts as a dense layer, and stays 2D."""
    _require_convertible(network)
    dense = set()

    def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.shape[2:] == (1, 1):
            dense.add(layer)

    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    # A head that needs another input size may fail, but only after the convolutions have run.
    with hooked(convolutions, after=watch), dry_run(network) as device, suppress(CloBenchError), explained("It failed"):
        network(torch.zeros(1, 3, PHOTO_SIDE, PHOTO_SIDE, device=device))
    return [layer for layer in convolutions if layer not in dense]


def _require_convertible(network: nn.Module) -> None:
    convolutions = nn.Conv2d, *(getattr(layers, name) for name in TIMM_CONVOLUTIONS)
    hint = "Choose a convolutional network, or depth=1, which runs any network on each slice alone."
    for name, layer in network.named_modules():
        known = type(layer) in convolutions or isinstance(layer, nn.Linear)
        # A parameter with several axes is a kernel or a position embedding. Per-channel scales work in 3D as they are.
        spatial = [key for key, values in layer.named_parameters(recurse=False) if values.squeeze().ndim > 1]
        if not known and (spatial or isinstance(layer, nn.Conv2d)):
            where = f"{name}.{spatial[0]}".strip(".") if spatial and any(layer.children()) else name
            raise CloBenchError(f"The layer {layer_name(where, layer)} has no 3D counterpart. {hint}")
    if not any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
        first = next((item for item in network.named_modules() if any(True for _ in item[1].parameters(False))), None)
        where = layer_name(*(first or ("", network)))
        raise CloBenchError(f"The layer {where} has no 3D counterpart, and the network has no convolution. {hint}")
