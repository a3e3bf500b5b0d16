"""Untrained networks: five small ones of our own, and timm's with a stem for small images.

Model folders name these architectures, so a change here must keep their stored weights loadable.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy import timm

from robustbench_clo.core.errors import explained, unknown_name
from robustbench_clo.core.types import Size

OVERSIZED_HEAD = 2


class Whiten(nn.Module):
    """Decorrelates 2×2 patches with fixed filters, which speeds up short runs severalfold (Page 2019)."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", torch.zeros(24, 3, 2, 2))

    def fit(self, images: Tensor) -> None:
        variances, directions = torch.linalg.eigh(F.unfold(images, 2).transpose(0, 1).flatten(1).cov())
        filters = (directions / (variances + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        self.filters.copy_(torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.filters)


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, values: Tensor) -> Tensor:
        return self.factor * values


def _small_cnn(widths: tuple[int, ...], classes: int, size: Size) -> nn.Module:
    """Jordan's airbench network (2024), narrowed for a CPU. It pools early, and its filters start as the identity."""

    def convolution(inputs: int, outputs: int) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        nn.init.dirac_(layer.weight.data[:inputs])
        return layer

    layers: list[nn.Module] = [Whiten(), nn.GELU()]
    for inputs, outputs in pairwise((24, *widths)):
        layers += [convolution(inputs, outputs), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.GELU()]
        layers += [convolution(outputs, outputs), nn.BatchNorm2d(outputs), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes), Scale(1 / 6))


class Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Any:
        return maps + super().forward(maps)  # type: ignore[no-untyped-call]


class Swap(nn.Module):
    """Swaps two axes of a batch of feature maps."""

    def __init__(self, first: int, second: int) -> None:
        super().__init__()
        self.axes = first, second

    def forward(self, maps: Tensor) -> Tensor:
        return maps.transpose(*self.axes).contiguous(memory_format=torch.channels_last)


def _slice_cnn(classes: int, size: Size) -> nn.Module:
    """A network for square or thin slices of a few pixels. Its depth and kernel sizes follow from the slice's size."""

    def block(inputs: int, outputs: int, *pool: nn.Module) -> list[nn.Module]:
        kernel = 3 if height > 1 else 1, 3 if width > 1 else 1
        layer = nn.Conv2d(inputs, outputs, kernel, padding=(kernel[0] // 2, kernel[1] // 2), bias=False)
        nn.init.dirac_(layer.weight.data[:inputs])
        return [layer, *pool, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    # A CPU convolves wide maps faster than tall ones, and a batch of single lines faster as the rows of one map.
    layers: list[nn.Module] = [Swap(2, 3)] if size[0] > size[1] else []
    channels, (height, width), stacked = 3, sorted(size), False
    if height > 1:
        layers += [Whiten(), nn.ReLU(inplace=True)]
        channels, height, width = 24, height - 1, width - 1
    while height * width > 6:
        outputs = 96 if channels < 96 else min(288, channels + 96)
        layers += block(channels, outputs, nn.MaxPool2d((min(2, height), 2), ceil_mode=True))
        channels, height, width = outputs, -(-height // 2), -(-width // 2)
        layers += [Swap(0, 2)] if height == 1 and not stacked else []
        layers += [Residual(*block(channels, channels), *block(channels, channels))]
        stacked = height == 1
    layers += [Swap(0, 2)] if stacked else []
    hidden = nn.Linear(channels * height * width, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.Flatten(), *hidden, nn.Linear(512, classes), Scale(1 / 2))


def _hardness_cnn(classes: int, size: Size) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in ((3, 32, 3), (32, 64, 3), (64, 128, 3), (128, 256, 2)):
        for width in (inputs, outputs):
            # With an even kernel, "same" padding goes on the right and at the bottom.
            layers += [nn.ZeroPad2d((0, 1, 0, 1))] if kernel == 2 else []
            layers += [nn.Conv2d(width, outputs, kernel, padding=(kernel - 1) // 2), nn.ELU()]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.25)]
    flat = 256 * max(1, (size[0] // 16) * (size[1] // 16))
    head = nn.Flatten(), nn.Linear(flat, 512), nn.ELU(), nn.Dropout(0.5), nn.Linear(512, classes)
    network = nn.Sequential(*layers, *head)
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:  # Keras's default initialisation
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return network


def _mlp(classes: int, size: Size) -> nn.Module:
    hidden = [layer for inputs in (3 * size[0] * size[1], 512, 512) for layer in (nn.Linear(inputs, 512), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, classes))


BUILT_IN: dict[str, Callable[[int, Size], nn.Module]] = {
    "small-cnn": partial(_small_cnn, (48, 128, 192)),
    "tiny-cnn": partial(_small_cnn, (16, 48, 96)),
    "slice-cnn": _slice_cnn,
    "hardness-cnn": _hardness_cnn,
    "mlp": _mlp,
}


SUMMARIES = {
    "small-cnn": "For `train`: a fast network for small images on a CPU",
    "tiny-cnn": "For `ablate`: small-cnn at a third of the cost, for studies of many models on a CPU",
    "slice-cnn": "For `train --defense volumizer`: a fast network for slices of a few pixels",
    "hardness-cnn": "For `train`: the eight-layer CNN of the instance-hardness studies",
    "mlp": "For `train`: three hidden layers of 512 units",
}


def require_trainable(name: str) -> None:
    """Refuse a name that is neither a built-in architecture nor one of timm's."""
    if name not in BUILT_IN and name not in timm.list_models() and name not in timm.list_pretrained():
        hint = f"`train` takes {', '.join(BUILT_IN)}, a timm name, a model folder or file.py:factory."
        raise unknown_name("model", name, [*BUILT_IN, *timm.list_models()], hint)


def build_network(name: str, classes: int, size: Size, small_stem: bool, pretrained: bool = False) -> nn.Module:
    """Build a built-in or timm architecture for inputs of `size`. `small_stem` adapts timm's to small images."""
    require_trainable(name)
    if name in BUILT_IN:
        return BUILT_IN[name](classes, size)

    config: Any = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {"img_size": size} if config and config.fixed_input_size else {}
    if small_stem and options:
        options["patch_size"] = max(2, min(size) // 8)
    with explained(f"{name} could not be built", "Check --size, and for pretrained weights your connection."):
        network: nn.Module = timm.create_model(name, pretrained, num_classes=classes, **options)
    if small_stem and not options:
        _shrink_stem(network)
    if not (pretrained and classes == config.num_classes):  # timm then keeps the trained head
        _shrink_head(network, classes)
    return network


@torch.no_grad()
def _shrink_head(network: nn.Module, classes: int) -> None:
    """Scale an oversized new head down to the size at which torch starts a dense layer.

    timm sizes the head of an EfficientNet by its number of classes, so that for ten it starts eleven times too large.
    That multiplies every gradient, and the first steps ruin the network.
    """
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if layers and len(weight := layers[-1].weight) == classes:
        excess = weight.std() * math.sqrt(3 * weight[0].numel())
        if excess > OVERSIZED_HEAD:
            weight /= excess


def _shrink_stem(network: nn.Module) -> None:
    """Keep the resolution in the stem: a strided first convolution becomes 3×3 with stride 1, and pooling goes."""
    name, first = next((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d))
    if first.stride != (1, 1):
        network.set_submodule(name, nn.Conv2d(3, first.out_channels, 3, padding=1, bias=first.bias is not None))
    for name in {"maxpool", "stem.pool", "features.pool0"} & dict(network.named_modules()).keys():
        network.set_submodule(name, nn.Identity())
