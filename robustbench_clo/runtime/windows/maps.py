"""A feature map of some base images, which carries a window of other values for each of their variants."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.runtime.windows.geometry import CELLWISE, Geometry, Kernels, Pair, Reading, Window


@dataclass
class Cache:
    """What the windows need of the base images' pass, in the order of use. With it, later runs skip that pass."""

    enabled: bool
    _entries: list[Any] = field(default_factory=list)
    _next: int = 0

    @property
    def is_replaying(self) -> bool:
        return self._next < len(self._entries)

    def get[T](self, compute: Callable[[], T]) -> T:
        if not self.enabled:
            return compute()
        if not self.is_replaying:
            self._entries.append(compute())
        entry: T = self.next()
        return entry

    def next(self) -> Any:
        self._next += 1
        return self._entries[self._next - 1]

    def rewind(self) -> None:
        self._next = 0


@dataclass
class Run:
    """What all maps of one batch share."""

    geometry: Geometry
    cache: Cache
    apply: Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any]
    """Runs one of torch's functions on arguments that hold windowed maps."""
    base_work: int = 0
    window_work: int = 0


@dataclass(frozen=True)
class Variants:
    run: Run
    values: Tensor
    """The values inside each variant's window, or all its values if `window` is None. Images vary fastest."""
    window: Window | None
    axes: Pair = (2, 3)
    """The dimensions that hold the map's rows and columns."""

    def size_of(self, tensor: Tensor) -> Pair:
        """The rows and columns of a tensor that is broadcast against this map."""
        shape = (1,) * (4 - tensor.ndim) + tensor.shape
        return shape[self.axes[0]], shape[self.axes[1]]


class Windowed(Tensor):
    """To the model this is the tensor of its base images, so the model's own code decides what runs."""

    variants: Variants

    @classmethod
    def of(cls, base: Tensor, variants: Variants) -> Windowed:
        tensor = base if isinstance(base, cls) else base.as_subclass(cls)
        tensor.variants = variants
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return maps_in(args, kwargs or {})[0].variants.run.apply(func, args, kwargs or {})

    def read(self, wanted: Window, kernels: Kernels = CELLWISE, fill: float = 0) -> Tensor:
        """What the kernels read of each variant's map to compute the `wanted` window. By default, that window."""
        own = self.variants
        assert own.window
        if kernels == CELLWISE and own.run.geometry.same(own.window, wanted):
            return own.values
        reading = own.run.geometry.reading(own.window, wanted, kernels)
        cells = self.base_cells(reading, fill)
        changed = _as_cells(own.values, own.axes).index_select(0, reading.from_window)
        cells = (cells.clone() if own.run.cache.enabled else cells).index_copy_(0, reading.changed, changed)
        return cells.view(len(own.values), *reading.size, -1).movedim((1, 2), own.axes)

    def base_cells(self, reading: Reading, fill: float = 0) -> Tensor:
        """The base images' values [cells, channels] in the reading's rectangles."""

        def gathered() -> Tensor:
            cells = _as_cells(self, self.variants.axes).index_select(0, reading.from_base)
            return cells.index_fill_(0, reading.padding, fill)

        return self.variants.run.cache.get(gathered)

    def whole(self) -> Tensor:
        """All of each variant's values."""
        window = self.variants.window
        return self.read((window[0].whole, window[1].whole)) if window else self.variants.values


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among a function's arguments. torch's pytrees would take longer than a small window does."""
    groups = (each if isinstance(each, list | tuple) else (each,) for each in (*args, *kwargs.values()))
    return [each for group in groups for each in group if isinstance(each, Tensor)]


def maps_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Windowed]:
    return [each for each in tensors_in(args, kwargs) if isinstance(each, Windowed)]


def call_with(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], values: Iterable[Tensor]) -> Any:
    """Call the function with these values in place of the windowed maps among its arguments."""
    remaining = iter(values)

    def replaced(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(replaced, argument))
        return next(remaining) if isinstance(argument, Windowed) else argument

    return func(*map(replaced, args), **{name: replaced(each) for name, each in kwargs.items()})


def _as_cells(maps: Tensor, axes: Pair) -> Tensor:
    return maps.movedim(axes, (1, 2)).flatten(0, 2)
