"""Where `npixel` looks for new pixels: the best probes of a few lattices."""

import torch
from torch import Tensor

from robustbench_clo.edits import Edits

from ..lattices import Lattices
from .climb import Climb

LATTICES = 4
SURVEY_PASSES = 2 + LATTICES


def survey(climb: Climb, rows: Tensor, base: Edits, count: int) -> Edits:
    """For each row, the `count` single pixels that promise most when added to its base, the best first."""
    arena = climb.arena
    assert arena.reach is not None
    lattices = Lattices.draw(arena, len(rows), LATTICES, 1, 2 * arena.reach)
    y, x = lattices.corners.unbind(2)
    positions = y * arena.images.shape[3] + x
    colors = climb.contrasting(rows, positions)
    variants = map(Edits, positions.chunk(LATTICES, 1), colors.chunk(LATTICES, 1), strict=True)
    promise = lattices.promises(arena.probe(rows, base, [each.followed_by(base) for each in variants], climb.loss))

    picks = []
    for _ in range(min(count, positions.shape[1])):
        picks.append(best := promise.argmax(1, keepdim=True))
        # Neighbours mostly repeat each other's effect.
        close = (y - y.gather(1, best)) ** 2 + (x - x.gather(1, best)) ** 2 <= 2 * arena.reach**2
        promise = torch.where(close, promise - promise.abs() / 2, promise).scatter(1, best, -torch.inf)
    chosen = torch.cat(picks, 1)
    return Edits(positions.gather(1, chosen), colors.take_along_dim(chosen[..., None], 1))
