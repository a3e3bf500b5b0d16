"""Where `npixel` looks for new pixels: lattices of probes, each read off the arena's map of effects."""

import torch
from torch import Tensor

from robustbench_clo.edits import Edits

from .climb import Climb

LATTICES = 4
SURVEY_PASSES = 2 + LATTICES
MAX_PROBES_A_SIDE = 32
LATTICE_SHIFTS = torch.arange(LATTICES)[:, None] * torch.tensor([0.7549, 0.5698])
"""The R2 sequence: successive lattices fall evenly between each other."""


def survey(climb: Climb, rows: Tensor, base: Edits, count: int) -> Edits:
    """For each row, the `count` single pixels that promise most when added to its base, the best first."""
    arena = climb.arena
    assert arena.reach is not None
    size = torch.tensor(arena.images.shape[2:])
    probes = (size / max(1.0, 2 * arena.reach)).long().clamp(1, MAX_PROBES_A_SIDE)
    spacing = size / probes
    offsets = (torch.rand(len(rows), 1, 2, generator=arena.generator) + LATTICE_SHIFTS) % 1
    ys, xs = (
        ((torch.arange(int(probes[axis])) + offsets[..., axis, None]) * spacing[axis]).long().minimum(size[axis] - 1)
        for axis in (0, 1)
    )
    positions = (ys[..., None] * size[1] + xs[:, :, None]).flatten(1)
    colors = climb.contrasting(rows, positions)
    lattices = map(Edits, positions.chunk(LATTICES, 1), colors.chunk(LATTICES, 1))
    maps = arena.probe(rows, base, [lattice.followed_by(base) for lattice in lattices], climb.loss)
    down, across = _windows(ys, maps.shape[2], size[0], spacing[0]), _windows(xs, maps.shape[3], size[1], spacing[1])
    promise = -(down @ maps @ across.mT).flatten(1)

    y, x = positions // size[1], positions % size[1]
    picks = []
    for _ in range(min(count, positions.shape[1])):
        picks.append(best := promise.argmax(1, keepdim=True))
        # Neighbours mostly repeat each other's effect.
        close = (y - y.gather(1, best)) ** 2 + (x - x.gather(1, best)) ** 2 <= 2 * arena.reach**2
        promise = torch.where(close, promise - promise.abs() / 2, promise).scatter(1, best, -torch.inf)
    chosen = torch.cat(picks, 1)
    return Edits(positions.gather(1, chosen), colors.take_along_dim(chosen[..., None], 1))


def _windows(centres: Tensor, cells: int, side: Tensor, spacing: Tensor) -> Tensor:
    """Flat-topped weights, along one axis, of the map's cells that belong to each probe."""
    distances = torch.arange(cells) * side / cells - centres[..., None]
    return torch.exp(-((distances / (0.55 * spacing)) ** 4))
