"""Sparse-RS (Croce et al. 2022): random search over pixels at the corners of the RGB cube. Scores only."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from robustbench_clo.core.edits import CORNERS, Edits
from robustbench_clo.search.arena import Arena

# The published schedule for 10,000 steps: after each break, the share of pixels swapped is divided further.
BREAKS = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)
DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


@dataclass(frozen=True)
class SparseRS:
    p_init: Annotated[float, Field(gt=0, le=1)] = 0.8

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = True
    gradients: ClassVar[bool] = False

    def default_queries(self, pixels: int) -> int:
        return 10_000

    def swaps(self, step: int, queries: int, budget: int) -> int:
        """The number of pixels that this step replaces."""
        share = self.p_init / DIVISORS[bisect_left(BREAKS, step * 10_000 // queries)]
        return max(1, int(share * budget))

    def run(self, arena: Arena) -> None:
        budget = arena.threat.count
        current = Edits.empty(len(arena.labels), budget)
        margins = torch.full((len(current),), torch.inf)
        step = 0
        while len(rows := arena.open()):
            trial = current[rows]
            swaps = self.swaps(step, arena.queries, budget) if step else budget
            slots = torch.rand(len(rows), budget, generator=arena.generator).argsort(1)[:, :swaps]
            (_swap_by_listing if budget > max(16, len(arena.region.positions) / 8) else _swap_by_rejection)(
                trial, slots, arena
            )
            tried = arena.margins(rows, trial)
            better = tried < margins[rows]
            current[rows[better]], margins[rows[better]] = trial[better], tried[better]
            step += 1


def _swap_by_rejection(trial: Edits, slots: Tensor, arena: Arena) -> None:
    """Give the slots new positions and colours, drawing a position again while it is taken."""
    for slot in slots.T:
        where = torch.arange(len(trial)), slot
        trial.positions[where] = _free_positions(trial.positions, arena)
        trial.colors[where] = CORNERS[torch.randint(8, (len(trial),), generator=arena.generator)]


def _swap_by_listing(trial: Edits, slots: Tensor, arena: Arena) -> None:
    """Give the slots new positions and colours, where an edit covers too much of the image for rejection sampling.

    If too few positions are free, those just given up are taken again.
    """
    rows = torch.arange(len(trial))[:, None]
    taken = torch.zeros(len(trial), arena.pixels + 1)  # the last column takes the unused slots
    taken[rows, trial.positions] = 2
    taken[rows, trial.positions[rows, slots]] = 1
    order = taken[:, :-1] + 0.5 * torch.rand(len(trial), arena.pixels, generator=arena.generator)
    order += 3 * ~arena.region.mask.flatten()
    trial.positions[rows, slots] = order.topk(slots.shape[1], largest=False).indices
    trial.colors[rows, slots] = CORNERS[torch.randint(8, slots.shape, generator=arena.generator)]


def _free_positions(taken: Tensor, arena: Arena) -> Tensor:
    """One position per row, uniform over those not taken, without listing the image's pixels."""
    positions = arena.region.draw((len(taken),), arena.generator)
    while len(arena.region.positions) > taken.shape[1] and (clash := (taken == positions[:, None]).any(1)).any():
        positions[clash] = arena.region.draw((int(clash.sum()),), arena.generator)
    return positions
