"""Sparse-RS (Croce et al. 2022): random search over pixels at the corners of the RGB cube. Scores only."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from robustbench_clo.core.edits import Edits, corner_colors, row_numbers
from robustbench_clo.core.randomness import integers, uniform
from robustbench_clo.search.arena import Arena

# The published schedule for 10,000 steps: after each break, the share of pixels swapped is divided further.
BREAKS = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)
DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


@dataclass(frozen=True)
class SparseRS:
    p_init: Annotated[float, Field(gt=0, le=1)] = 0.8

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = True
    on_device: ClassVar[bool] = True
    gradients: ClassVar[bool] = False

    def default_queries(self, pixels: int) -> int:
        return 10_000

    def swaps(self, step: int, queries: int, budget: int) -> int:
        """The number of pixels that this step replaces."""
        share = self.p_init / DIVISORS[bisect_left(BREAKS, step * 10_000 // queries)]
        return max(1, int(share * budget))

    def run(self, arena: Arena) -> None:
        budget = arena.threat.count
        current = Edits.empty(len(arena.labels), budget, arena.device)
        margins = torch.full((len(current),), torch.inf, device=arena.device)
        step = 0
        while len(rows := arena.open()):
            trial = current[rows]
            swaps = self.swaps(step, arena.queries, budget) if step else budget
            slots = uniform(arena.generator, len(rows), budget).argsort(1)[:, :swaps]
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
        where = row_numbers(slots), slot
        trial.positions[where] = _free_positions(trial.positions, arena)
        trial.colors[where] = corner_colors(integers(arena.generator, len(trial), high=8))


def _swap_by_listing(trial: Edits, slots: Tensor, arena: Arena) -> None:
    """Give the slots new positions and colours, where an edit covers too much of the image for rejection sampling.

    If too few positions are free, those just given up are taken again.
    """
    rows = row_numbers(slots)[:, None]
    taken = trial.colors.new_zeros(len(trial), arena.pixels + 1)  # the last column takes the unused slots
    taken[rows, trial.positions] = 2
    taken[rows, trial.positions[rows, slots]] = 1
    order = taken[:, :-1] + 0.5 * uniform(arena.generator, len(trial), arena.pixels)
    order += 3 * ~arena.region.mask.flatten()
    trial.positions[rows, slots] = order.topk(slots.shape[1], largest=False).indices
    trial.colors[rows, slots] = corner_colors(integers(arena.generator, *slots.shape, high=8))


def _free_positions(taken: Tensor, arena: Arena) -> Tensor:
    """One position per row, uniform over those not taken, without listing the image's pixels."""
    positions = arena.region.draw((len(taken),), arena.generator)
    while len(arena.region.positions) > taken.shape[1] and (clash := (taken == positions[:, None]).any(1)).any():
        positions[clash] = arena.region.draw((int(clash.sum()),), arena.generator)
    return positions
