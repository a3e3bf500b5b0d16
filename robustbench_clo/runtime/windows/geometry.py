"""Where a variant's window lies in each feature map, and which cells a layer reads to compute it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

type Pair = tuple[int, int]


class Kernel(NamedTuple):
    """One axis of a convolution or pooling. The default reads each cell alone."""

    side: int = 1
    stride: int = 1
    padding: int = 0


@dataclass(frozen=True)
class Span:
    """One axis of a window. A change centred on pixel p reaches the cells within `radius` of `p / stride + offset`."""

    cells: int
    """The length of the whole map."""
    radius: float
    stride: int = 1
    offset: float = 0.0

    def after(self, kernel: Kernel) -> Span:
        """The span in the kernel's output."""
        (side, stride, padding), half = kernel, (kernel.side - 1) / 2
        cells = (self.cells + 2 * padding - side) // stride + 1
        return Span(cells, (self.radius + half) / stride, self.stride * stride, (self.offset + padding - half) / stride)

    def joined(self, other: Span) -> Span:
        """A span that holds both."""
        if other.stride != self.stride:
            return self.whole
        return replace(self, radius=max(self.radius, other.radius + abs(other.offset - self.offset)))

    @property
    def whole(self) -> Span:
        return replace(self, radius=math.inf)


type Window = tuple[Span, Span]
type Kernels = tuple[Kernel, Kernel]
CELLWISE = Kernel(), Kernel()


@dataclass(frozen=True)
class Reading:
    """The indices that fill one rectangle for each variant. They count cells across the whole batch."""

    size: Pair
    from_base: Tensor
    padding: Tensor
    """The rectangles' cells that lie outside the map."""
    changed: Tensor
    """Their cells that lie inside the variant's window. `from_window` has the same cells' places there."""
    from_window: Tensor


class Geometry:
    """The windows of one batch. They depend on a map's size and stride alone, so most layers share their indices."""

    def __init__(self, corners: Tensor, side: int, spread: float) -> None:
        """Each variant changes a square with this side, whose top left corner is in `corners` [variants, images, 2].

        A window ends `spread` × √stride pixels beyond the square, even if the change reaches farther.
        """
        self.variants, self._images = corners.shape[:2]
        self._centres, self._side, self._spread = corners.flatten(0, 1) + (side - 1) / 2, side, spread
        self._readings: dict[tuple[object, ...], Reading] = {}

    def same(self, first: Window, second: Window) -> bool:
        return list(map(self._placement, first)) == list(map(self._placement, second))

    def reading(self, window: Window, wanted: Window, kernels: Kernels = CELLWISE) -> Reading:
        """What the kernels read of a map with this window, to compute the `wanted` window of their output."""
        key = *map(self._placement, (*window, *wanted)), kernels
        if key not in self._readings:
            in_map, in_window = [], []
            for axis, (own, output, kernel) in enumerate(zip(window, wanted, kernels, strict=True)):
                length = (self._length(output) - 1) * kernel.stride + kernel.side
                starts = self._starts(output, axis) * kernel.stride - kernel.padding
                in_map.append(starts + torch.arange(length, device=starts.device))
                in_window.append(in_map[-1] - self._starts(own, axis))
            variants = torch.arange(len(self._centres), device=self._centres.device)
            base, inside = _cells(variants % self._images, in_map, [span.cells for span in window])
            own_cells, changed = _cells(variants, in_window, list(map(self._length, window)))
            size, padding = (in_map[0].shape[1], in_map[1].shape[1]), (~inside).nonzero()[:, 0]
            self._readings[key] = Reading(size, base * inside, padding, changed.nonzero()[:, 0], own_cells[changed])
        return self._readings[key]

    def _length(self, span: Span) -> int:
        if math.isinf(span.radius):
            return span.cells
        most = min(span.cells, (self._side + 2 * self._spread * math.sqrt(span.stride)) / span.stride)
        return min(span.cells, math.floor(2 * span.radius) + 1, max(2, round(most)))

    def _starts(self, span: Span, axis: int) -> Tensor:
        """Each variant's first cell along an axis, as [variants, 1]."""
        length = self._length(span)
        first = (self._centres[:, axis, None] / span.stride + span.offset - length / 2).ceil().long()
        return first.clamp(0, span.cells - length)

    def _placement(self, span: Span) -> tuple[float, ...]:
        length = self._length(span)
        return (length,) if length == span.cells else (length, span.cells, span.stride, span.offset)


def _cells(maps: Tensor, lines: list[Tensor], size: list[int]) -> tuple[Tensor, Tensor]:
    """The flat indices of rows crossed with columns in each of the maps, and which of them lie inside."""
    y, x = lines[0][:, :, None], lines[1][:, None]
    inside = (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])
    return ((maps[:, None, None] * size[0] + y) * size[1] + x).flatten(), inside.flatten()
