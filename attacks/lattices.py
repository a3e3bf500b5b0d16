"""Lattices of distant probes, each of which is read off the arena's map of effects."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_clo.arena import Arena

MAX_PROBES_A_SIDE = 32
R2 = torch.tensor([0.7549, 0.5698])
"""Successive multiples fall evenly between each other."""


@dataclass(frozen=True)
class Lattices:
    ys: Tensor
    """[rows, lattices, probes down] of the probes' top rows."""
    xs: Tensor
    spacing: Tensor
    side: int
    size: Tensor

    @classmethod
    def draw(cls, arena: Arena, rows: int, lattices: int, side: int, distance: float) -> Lattices:
        """For squares of `side` pixels, at least `distance` apart."""
        size = torch.tensor(arena.images.shape[2:])
        places = size - side + 1
        probes = (places / max(side, distance)).long().clamp(1, MAX_PROBES_A_SIDE)
        spacing = places / probes
        offsets = (torch.rand(rows, 1, 2, generator=arena.generator) + torch.arange(lattices)[:, None] * R2) % 1
        ys, xs = (
            ((torch.arange(int(probes[axis])) + offsets[..., axis, None]) * spacing[axis])
            .long()
            .minimum(places[axis] - 1)
            for axis in (0, 1)
        )
        return cls(ys, xs, spacing, side, size)

    @property
    def corners(self) -> Tensor:
        """[rows, probes, 2] of (y, x), lattice after lattice."""
        return torch.stack(torch.broadcast_tensors(self.ys[..., None], self.xs[:, :, None]), -1).flatten(1, 3)

    def promises(self, maps: Tensor) -> Tensor:
        """[rows, probes] of the fall in loss that the maps credit to each probe."""
        return -(self._windows(self.ys, 0, maps.shape[2]) @ maps @ self._windows(self.xs, 1, maps.shape[3]).mT).flatten(
            1
        )

    def _windows(self, starts: Tensor, axis: int, cells: int) -> Tensor:
        """Flat-topped weights, along one axis, of the map's cells that belong to each probe."""
        distances = torch.arange(cells) * self.size[axis] / cells - (starts[..., None] + (self.side - 1) / 2)
        return torch.exp(-((distances / (0.55 * self.spacing[axis])) ** 4))
