"""A survey rates many new groups for `npixel` in a few passes, by probing lattices of them."""

import math

import torch
from torch import Tensor

from robustbench_clo.core.edits import Edits, row_numbers

from ..shared.lattices import Lattices, reach_of
from .climb import Climb

LATTICES = 4
SURVEY_PASSES = 2 * LATTICES
"""The most that a survey costs."""


def survey(climb: Climb, rows: Tensor, count: int) -> tuple[Edits, Tensor]:
    """For each row, the `count` groups with the highest estimated gain per pixel, best first, and their gains."""
    arena, proposals = climb.arena, climb.proposals
    reach = reach_of(arena)
    # A group that takes most of the budget would replace the current pixels, and not join them.
    base = (
        climb.current[rows].edits
        if climb.slots > 1.5 * proposals.usual_size
        else Edits.empty(len(rows), 0, arena.device)
    )
    distance = 2 * reach + max(0, math.sqrt(proposals.usual_size) - 2)
    through = proposals.places(rows, LATTICES) if climb.total_gain or arena.threat.region else None
    lattices = Lattices.draw(arena, len(rows), LATTICES, 1, distance, through)
    places = lattices.corners
    # Each lattice has one shape and palette, or a useless probe would be credited with its neighbours' effect.
    arms = proposals.bandit.draw(len(rows), LATTICES)
    each_arm = arms.repeat_interleave(places.shape[1] // LATTICES, 1)
    probes = proposals.groups(rows, each_arm, places)
    gains = lattices.gains(arena, rows, base, probes, climb.loss)
    anchors = probes.positions[..., 0].view(arms.numel(), -1)
    proposals.learn(rows.repeat_interleave(LATTICES), arms.flatten(), anchors, gains.view_as(anchors))

    promise, picks, (y, x) = gains / proposals.sizes[each_arm], [], places.unbind(2)
    promise = promise.masked_fill(~arena.region.allows(probes.positions[..., 0]), -torch.inf)
    for _ in range(min(count, places.shape[1])):
        picks.append(best := promise.argmax(1, keepdim=True))
        # Neighbours mostly repeat each other's effect.
        close = (y - y.gather(1, best)) ** 2 + (x - x.gather(1, best)) ** 2 <= 2 * reach**2
        promise = torch.where(close, promise - promise.abs() / 2, promise).scatter(1, best, -torch.inf)
    chosen = row_numbers(rows)[:, None], torch.cat(picks, 1)
    return arena.region.clipped(Edits(probes.positions[chosen], probes.colors[chosen])), gains[chosen]
