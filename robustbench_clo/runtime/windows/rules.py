"""How each kind of operation acts on windows. A rule takes the function and its arguments, and may decline."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.utils._pytree import tree_leaves

from robustbench_clo.runtime.windows.geometry import Kernel
from robustbench_clo.runtime.windows.maps import Variants, Windowed, call_with, maps_in, tensors_in

type Function = Callable[..., Any]
type Rule = Callable[..., Variants | None]


def variants_after(name: str, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Variants]:
    """The variants of each of the function's results."""
    rule = _rule_for(name)
    variants = rule(func, *args, **kwargs) if rule else None
    return [variants] if variants else _on_whole_maps(name, func, args, kwargs)


def _treats_images_alone(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the variants of a whole map can run as one batch, as in a gate or a head. That is faster than a vmap."""
    if not args or not isinstance(args[0], Windowed) or args[0].variants.window or len(maps_in(args, kwargs)) > 1:
        return False
    is_layer = (name, args[0].ndim) in (("conv2d", 4), ("linear", 2))
    return is_layer or (_rule_for(name) is _cellwise and len(tensors_in(args, kwargs)) == 1)


def _on_whole_maps(name: str, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Variants]:
    """Without a rule, the operation runs on all of each variant's values, and nothing is saved from there on."""
    if _treats_images_alone(name, args, kwargs):
        return [replace(args[0].variants, values=func(args[0].variants.values, *args[1:], **kwargs))]
    maps = maps_in(args, kwargs)
    values = [each.whole().unflatten(0, (-1, len(each))) for each in maps]
    with warnings.catch_warnings(action="ignore"):  # vmap warns of each operation that it runs in a loop
        results = torch.vmap(partial(call_with, func, args, kwargs))(values)
    return [replace(maps[0].variants, values=each.flatten(0, 1), window=None) for each in tensors_in([results], {})]


def _cellwise(func: Function, *args: Any, **kwargs: Any) -> Variants | None:
    """Any operation among maps of one size and values that are the same for all cells."""
    largest = max(maps := maps_in(args, kwargs), key=Tensor.numel)
    own, size = largest.variants, largest.variants.size_of(largest)
    if (window := own.window) is None:
        return None
    for each in tensors_in(args, kwargs):
        if isinstance(each, Windowed) and each.variants.window and each.variants.axes == own.axes:
            if own.size_of(each) != size:
                return None
            window = window[0].joined(each.variants.window[0]), window[1].joined(each.variants.window[1])
        elif own.size_of(each) != (1, 1) or (isinstance(each, Windowed) and each.ndim != 4):
            return None

    def values_of(each: Windowed) -> Tensor:
        if each.variants.window:
            return each.read(window)
        # A gate, as in squeeze-excitation, is held fixed. Otherwise every cell would change.
        return own.run.cache.get(lambda: each.repeat(own.run.geometry.variants, 1, 1, 1))

    return replace(own, values=call_with(func, args, kwargs, [values_of(each) for each in maps]), window=window)


def _over_channels(func: Function, x: Windowed, *args: Any, **kwargs: Any) -> Variants | None:
    """A layer whose weights mix or scale the channels of each cell."""
    own, channels = x.variants, 1 if func is F.batch_norm else 3
    if own.window is None or channels in own.axes or (func is F.layer_norm and len(args[0]) > 1):
        return None
    return replace(own, values=func(own.values, *args, **kwargs))


def _cat(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> Variants | None:
    maps = [each for each in maps_in(tensors, {}) if each.variants.window]
    fits = len(maps) == len(tensors) and dim % 4 not in (0, *maps[0].variants.axes)
    return _cellwise(func, tensors, dim) if fits else None


def _permute(func: Function, x: Windowed, *dims: Any) -> Variants | None:
    own, order = x.variants, [each % 4 for each in tree_leaves(dims)]
    if own.window is None or order[0] != 0:
        return None
    return replace(own, values=own.values.permute(order), axes=(order.index(own.axes[0]), order.index(own.axes[1])))


def _sliding(x: Windowed, unpadded: Function, side: Any, stride: Any, padding: Any, fill: float = 0) -> Variants | None:
    own = x.variants
    if own.window is None or own.axes != (2, 3) or isinstance(padding, str):
        return None
    down, across = map(Kernel, *map(_pair, (side, stride, padding)), strict=True)
    window = own.window[0].after(down), own.window[1].after(across)
    return replace(own, values=unpadded(x.read(window, (down, across), fill)), window=window)


def _conv(
    func: Function,
    x: Windowed,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Variants | None:
    side = [(length - 1) * step + 1 for length, step in zip(weight.shape[2:], _pair(dilation), strict=True)]
    return _sliding(x, lambda cells: func(cells, weight, bias, stride, 0, dilation, groups), side, stride, padding)


def _pool(
    func: Function, x: Windowed, kernel_size: Any, stride: Any = None, padding: Any = 0, *args: Any, **kwargs: Any
) -> Variants | None:
    """Only with the other options at their defaults."""
    is_mean = func is F.avg_pool2d
    defaults = {"ceil_mode": False, "count_include_pad": True} if is_mean else {"dilation": 1, "ceil_mode": False}
    options = dict(zip([*defaults, "last"], args, strict=False)) | kwargs
    if any((value or False) != defaults.get(name, False) for name, value in options.items()):
        return None
    stride, fill = stride or kernel_size, 0 if is_mean else -math.inf
    return _sliding(x, lambda cells: func(cells, kernel_size, stride), kernel_size, stride, padding, fill)


def _pad(func: Function, x: Windowed, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Variants | None:
    """Constant padding of the rows and columns, as in timm's ports from TensorFlow."""
    own = x.variants
    if own.window is None or own.axes != (2, 3) or mode != "constant" or len(pad) != 4:
        return None
    down, across = Kernel(padding=pad[2]), Kernel(padding=pad[0])
    window = (
        replace(own.window[0].after(down), cells=x.shape[2] + pad[2] + pad[3]),
        replace(own.window[1].after(across), cells=x.shape[3] + pad[0] + pad[1]),
    )
    return replace(own, values=x.read(window, (down, across), value or 0), window=window)


def _mean(func: Function, x: Windowed, dim: Any = None, keepdim: bool = False) -> Variants | None:
    """The mean of a whole map changes by as much as its window's sum does."""
    own = x.variants
    if own.window is None or {each % 4 for each in tree_leaves(dim or ())} != set(own.axes):
        return None
    before = x.base_cells(own.run.geometry.reading(own.window, own.window)).unflatten(0, (len(own.values), -1))
    change = own.values.sum(own.axes, dtype=torch.float32) - before.sum(1, dtype=torch.float32)
    base = own.run.cache.get(lambda: x.mean(own.axes, dtype=torch.float32))
    means = base.repeat(own.run.geometry.variants, 1) + change / math.prod(own.size_of(x))
    shape = [1 if axis in own.axes else length for axis, length in enumerate(own.values.shape)]
    return replace(own, values=(means.view(shape) if keepdim else means).to(x.dtype), window=None)


def _adaptive_mean(func: Function, x: Windowed, output_size: Any) -> Variants | None:
    return _mean(func, x, (2, 3), True) if _pair(output_size) == (1, 1) else None


RULES: dict[str, Rule] = {
    "conv2d": _conv,
    "max_pool2d": _pool,
    "avg_pool2d": _pool,
    "pad": _pad,
    "mean": _mean,
    "adaptive_avg_pool2d": _adaptive_mean,
    "cat": _cat,
    "permute": _permute,
    **dict.fromkeys(("batch_norm", "layer_norm", "linear"), _over_channels),
    **dict.fromkeys(("dropout", "contiguous", "float", "to", "hardswish", "relu6"), _cellwise),
}


@cache
def _rule_for(name: str) -> Rule | None:
    operator = getattr(torch.ops.aten, name.strip("_"), None)
    tags = [tag for overload in operator.overloads() for tag in getattr(operator, overload).tags] if operator else []
    return RULES.get(name, _cellwise if torch.Tag.pointwise in tags else None)
