"""Ways to cut an image into slices of one shape: tiles, interleaved grids and column bands."""

from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral

import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size

MAX_SLICES = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Partition:
    """A way to cut images of one size into slices, which are numbered in raster order.

    A slice is one group of the image's rows crossed with one group of its columns. A group that the image's edge cuts
    short repeats its own last row or column, so that a slice never borrows another's pixels.
    """

    name: str
    size: Size
    rows: Tensor
    """The image's rows in each group, as [groups, slice height]. `columns` holds its columns in the same way."""
    columns: Tensor
    _copies: dict[tuple[torch.device, str], Tensor] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if len(self) > MAX_SLICES:
            raise CloBenchError(
                f"{self} are {len(self):,} slices, and the limit is {MAX_SLICES:,}. Cut fewer, or give fewer masks."
            )

    def __len__(self) -> int:
        return len(self.rows) * len(self.columns)

    def __repr__(self) -> str:
        return f"{self.name} of a {self.size[0]}×{self.size[1]} image"

    @property
    def slice_size(self) -> Size:
        return self.rows.shape[1], self.columns.shape[1]

    @cached_property
    def positions(self) -> Tensor:
        """The position `y * width + x` in the image of each slice's pixels, as [slices, height, width]."""
        return (self.rows[:, None, :, None] * self.size[1] + self.columns[:, None]).flatten(0, 1)

    def on(self, device: torch.device, name: str = "positions") -> Tensor:
        """Return one of its tensors on a device. The copy is kept, since a CUDA graph cannot record a copy."""
        if (device, name) not in self._copies:
            self._copies[device, name] = getattr(self, name).to(device)
        return self._copies[device, name]

    def cut(self, images: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Cut images into [n, slices, channels, height, width]. `chosen` [n, slices] picks each image's slices."""
        if images.ndim != 4 or tuple(images.shape[2:]) != self.size:
            raise CloBenchError(f"Images of shape {tuple(images.shape)} do not fit a model that cuts {self}.")
        pixels, positions = images.permute(0, 2, 3, 1).flatten(1, 2), self.on(images.device)
        if chosen is None:
            picked = pixels.index_select(1, positions.flatten())
        else:
            picked = pixels.gather(1, positions[chosen].flatten(1)[..., None].expand(-1, -1, pixels.shape[2]))
        # `len(images)` would fix the batch size of an export.
        return picked.view(images.shape[0], -1, *self.slice_size, images.shape[1]).permute(0, 1, 4, 2, 3)

    def holding(self, marks: Tensor) -> Tensor:
        """Which slices [n, slices] depend on a pixel that is not zero in `marks`, which is shaped like the images."""
        return self.cut(marks).flatten(2).any(2)

    def paste(self, slices: Tensor) -> Tensor:
        """Put all the slices of each image together again, as the inverse of `cut`."""
        positions = self.on(slices.device).flatten()
        first = positions.new_empty(self.size[0] * self.size[1])
        entries = torch.arange(len(positions), device=slices.device)
        first.scatter_reduce_(0, positions, entries, "amin", include_self=False)
        return slices.transpose(1, 2).flatten(2)[..., first].reshape(len(slices), -1, *self.size)


def tiles(size: Size, side: int) -> Partition:
    """Cut an image into square tiles that do not overlap."""
    _require_fit(f"Patches of {side}×{side}", size, (side, side))
    return Partition(f"{side}×{side} tiles", size, *(_consecutive(length, side, side) for length in size))


def grids(size: Size, steps: Size) -> Partition:
    """Cut an image into interleaved grids, each of which is the whole image at a lower resolution."""
    _require_fit(f"{steps[0]}×{steps[1]} grids", size, steps)
    return Partition(f"{steps[0]}×{steps[1]} grids", size, *map(_interleaved, size, steps, strict=False))


def bands(size: Size, width: int, stride: int = 1) -> Partition:
    """Cut an image into bands of columns. They run off both edges, so outer columns lie in as many as inner ones."""
    _require_fit(f"Bands of {width} columns", size, (1, width))
    if not 1 <= stride <= width:
        raise CloBenchError(f"Bands of {width} columns need a stride from 1 to {width}, or some columns are lost.")
    name = f"bands of {width} columns at stride {stride}"
    return Partition(name, size, _consecutive(size[0], size[0], size[0]), _consecutive(size[1], width, stride))


def _consecutive(length: int, width: int, stride: int) -> Tensor:
    return (torch.arange(stride - width, length, stride)[:, None] + torch.arange(width)).clamp(0, length - 1)


def _interleaved(length: int, step: int) -> Tensor:
    lines = torch.arange(step)[:, None] + torch.arange(0, length, step)
    return torch.where(lines < length, lines, lines - step)


def _require_fit(what: str, size: Size, extent: Size) -> None:
    if not all(isinstance(part, Integral) and 1 <= part <= whole for part, whole in zip(extent, size, strict=True)):
        raise CloBenchError(f"{what} do not fit an image of {size[0]}×{size[1]}.")
