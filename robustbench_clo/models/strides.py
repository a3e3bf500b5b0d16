"""Lets a network take slices that are too small for its convolutions and pooling."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
lazy from timm.layers import get_same_padding, to_2tuple

from robustbench_clo.core.errors import CloBenchError, explained, failure
from robustbench_clo.core.hooks import hooked
from robustbench_clo.core.types import Size
from robustbench_clo.models.modes import dry_run

WIDEST_PADDED = 3
"""A wider kernel that fits its input acts as a dense layer, as in VGG's head, and gets no padding."""


class StrideAdapted(nn.Module):
    """Runs a network on slices of a given size, with extra padding if it fails on them without.

    Each unpadded convolution and pooling is then padded, so that a stride s takes a side of n to ceil(n / s). No pixel
    is dropped, and a side of 1 stays 1. Stored models depend on this rule.
    """

    def __init__(self, network: nn.Module, size: Size) -> None:
        super().__init__()
        self.network, self.padded = network, False
        with dry_run(network) as device:
            slices = torch.zeros(2, 3, *size, device=device)
            with suppress(CloBenchError), explained("The slices are too small"):
                self(slices.clone())
                return
            self.padded = True
            with _naming_failed_layer(network, size):
                self(slices)

    def forward(self, slices: Tensor) -> Any:
        # Many networks pool by calling a function, so replacing their layers would not be enough.
        with _Padding() if self.padded else nullcontext():
            return self.network(slices)

    def extra_repr(self) -> str:
        return f"padded={self.padded}"


class _Padding(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and (pad := PADDERS.get(func)):
            args = pad(*args, **kwargs), *args[1:]
        return func(*args, **kwargs)


def _for_convolution(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    kernel = weight.shape[2:]
    dense = max(kernel) > WIDEST_PADDED and all(side <= limit for side, limit in zip(kernel, x.shape[2:], strict=True))
    return x if dense else _padded(x, kernel, stride, padding, dilation, "constant")


def _for_pooling(x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **options: Any) -> Tensor:
    return _padded(x, kernel_size, stride or kernel_size, padding, options.get("dilation", 1), "replicate")


PADDERS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.conv2d: _for_convolution,
    F.max_pool2d: _for_pooling,
    F.avg_pool2d: _for_pooling,
}


def _padded(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, mode: str) -> Tensor:
    if padding != "valid" and any(to_2tuple(padding)):
        return x
    down, across = map(get_same_padding, x.shape[2:], *map(to_2tuple, (kernel, stride, dilation)), strict=False)
    sides = across // 2, across - across // 2, down // 2, down - down // 2
    return F.pad(x, sides, mode) if any(sides) else x


def layer_name(name: str, layer: nn.Module) -> str:
    """The layer's name and class for a message, without the prefix that our wrappers add."""
    return f"{name.rpartition('network.')[2] or 'at the top'} ({type(layer).__name__})"


@contextmanager
def _naming_failed_layer(network: nn.Module, size: Size) -> Iterator[None]:
    names, running = {layer: name for name, layer in network.named_modules()}, [network]
    with hooked(names, before=lambda layer, _: running.append(layer), after=lambda *_: running.__delitem__(-1)):
        try:
            yield
        except Exception as error:
            what = f"The layer {layer_name(names[running[-1]], running[-1])} cannot take slices of {size[0]}×{size[1]}"
            raise failure(what, error, "Cut larger slices, or scale them up with the option resize.") from error
