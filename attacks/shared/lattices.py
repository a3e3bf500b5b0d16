"""Rates many small edits, called probes, in one pass. They lie on a lattice, far enough apart not to interact."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.logits import Loss
from robustbench_clo.core.randomness import uniform
from robustbench_clo.search.arena import Arena

MAX_PROBES_A_SIDE = 32
AMPLITUDE = 0.7
"""Without a probe layer, the gradient is taken with the pixels moved this share of the way to the probes' colours."""
DEFAULT_REACH = 0.6
"""Without a probe layer, the reach is taken to be this multiple of the square root of the image's side."""
R2_SEQUENCE = torch.tensor([0.7549, 0.5698])
"""The step of a low-discrepancy sequence, so that each lattice falls into the gaps of the earlier ones."""


@dataclass(frozen=True)
class Lattices:
    ys: Tensor
    """The probes' top rows, as [rows, lattices, probes]. `xs` holds their left columns."""
    xs: Tensor
    spacing: Tensor
    side: int
    size: Tensor

    @classmethod
    def draw(
        cls, arena: Arena, rows: int, lattices: int, side: int, distance: float, through: Tensor | None = None
    ) -> Lattices:
        """Random lattices of squares with this side, at least `distance` apart.

        `through` gives each lattice a (y, x) that one of its probes must lie on.
        """
        size, device = torch.tensor(arena.images.shape[2:]), arena.device
        places = size - side + 1
        probes = (places / max(side, distance)).long().clamp(1, MAX_PROBES_A_SIDE)
        spacing = places / probes
        shifts = torch.arange(lattices)[:, None] * R2_SEQUENCE
        offsets = (uniform(arena.generator, rows, 1, 2) + shifts.to(device)) % 1
        if through is not None:
            offsets = (through + 0.5) / spacing.to(device) % 1

        def starts(axis: int) -> Tensor:
            steps = torch.arange(int(probes[axis]), device=device) + offsets[..., axis, None]
            return (steps * spacing[axis]).long().clamp(max=int(places[axis]) - 1)

        return cls(starts(0), starts(1), spacing, side, size)

    @property
    def corners(self) -> Tensor:
        """The probes' top left corners as [rows, probes, 2] of (y, x), lattice after lattice."""
        return torch.stack(torch.broadcast_tensors(self.ys[..., None], self.xs[:, :, None]), -1).flatten(1, 3)

    def gains(self, arena: Arena, rows: Tensor, base: Edits, probes: Edits, loss: Loss) -> Tensor:
        """Estimate how much each of the probes [rows, probes, slots] would lower the loss if added to `base`."""
        shape = len(rows), self.ys.shape[1], -1
        positions, colors = probes.positions.reshape(shape), probes.colors.reshape(*shape, 3)
        variants = list(map(Edits, positions.unbind(1), colors.unbind(1), strict=True))
        if not _has_probe_layer(arena):
            gains = [_by_input_gradient(arena, rows, base, each, loss) for each in variants]
            return torch.cat(gains, 1).view_as(probes.positions).sum(2)
        maps = arena.probe(rows, base, [each.followed_by(base) for each in variants], loss)
        weights = self._covered if arena.probes_tokens else self._nearest
        down, across = weights(self.ys, 0, maps.shape[2]), weights(self.xs, 1, maps.shape[3])
        return -(down @ maps @ across.mT).flatten(1)

    def _covered(self, starts: Tensor, axis: int, cells: int) -> Tensor:
        """Weights along one axis, which are 1 for the tokens that hold a part of the probe."""
        first, last = ((starts[..., None] + offset) * cells // self.size[axis] for offset in (0, self.side - 1))
        tokens = torch.arange(cells, device=starts.device)
        return ((tokens >= first) & (tokens <= last)).float()

    def _nearest(self, starts: Tensor, axis: int, cells: int) -> Tensor:
        """Flat-topped weights along one axis, which assign the cells of the arena's map to the nearest probe."""
        pixels = torch.arange(cells, device=starts.device) * self.size[axis] / cells
        distances = pixels - (starts[..., None] + (self.side - 1) / 2)
        return torch.exp(-((distances / (0.55 * self.spacing[axis])) ** 4))


def reach_of(arena: Arena) -> float:
    """How many pixels a probe's effect spreads. Without a probe layer this is a guess."""
    return arena.reach or 0 if _has_probe_layer(arena) else DEFAULT_REACH * math.sqrt(min(arena.images.shape[2:]))


def passes_of(arena: Arena, lattices: int) -> int:
    """What `Lattices.gains` costs each row."""
    return 2 + lattices if _has_probe_layer(arena) else 2 * lattices


def _has_probe_layer(arena: Arena) -> bool:
    return (arena.reach or 0) >= 1


def _by_input_gradient(arena: Arena, rows: Tensor, base: Edits, probes: Edits, loss: Loss) -> Tensor:
    """Estimate each pixel's gain from the gradient part of the way to its colour, since the clean one says little."""
    positions = probes.positions.clamp(min=0)
    clean = arena.colors_at(rows, positions)
    on_the_way = Edits(probes.positions, clean.lerp(probes.colors, AMPLITUDE))
    gradients = arena.gradients(rows, on_the_way.followed_by(base), loss)[1]
    slopes = gradients.flatten(2).mT.take_along_dim(positions[..., None], 1)
    return (slopes * (clean - probes.colors)).sum(2) * (probes.positions != UNUSED)
