"""The moves of `npixel` that change many pixels in one trial, each chosen by a cheap estimate of its effect."""

from functools import partial

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.best_edits import last_per_row

from ..shared.lattices import passes_of
from .climb import Climb, GroupedEdits
from .moves import Move, moved, recolored
from .survey import LATTICES, SURVEY_PASSES, survey

SIDE = 4
"""A tweaked pixel's old and new places lie in one square of this side."""
ADDITIONS, MOST_FILLED, REMOVALS, TWEAKS = 16, 32, 8, 16
"""How many changes of each kind are rated. Each free slot, up to `MOST_FILLED`, brings one more addition."""
RECOLOR_SHARE = 0.3
DISCOUNT, CROWDING, NEAR = 0.8, 0.5, 8
"""An addition's gain is discounted, since it was picked as the best, and again for each better one this near."""


def screening_for(arena: Arena, surveys: bool) -> Move | None:
    """The move that suits the model, or None if its candidates must be tried one by one."""
    if surveys and arena.probes_tokens:
        return screen_tokens
    return partial(screen_windows, surveys) if arena.window_passes(SIDE, 1) else None


def screen_windows(surveys: bool, climb: Climb) -> None:
    """Rate new pixels, the loss of the weakest and tweaks to the strongest, and try the best of all together."""
    arena = climb.arena
    used = climb.current.used[arena.open()].sum(1)
    additions = ADDITIONS + min(MOST_FILLED, climb.free_slots)
    removals, tweaks = min(REMOVALS, int(used.max())), TWEAKS * bool(used.any())
    window_passes = arena.window_passes(SIDE, additions + removals + tweaks)
    if not len(rows := arena.open((passes_of(arena, LATTICES) if surveys else 0) + window_passes + 1)):
        return
    added = _surveyed(climb, rows, additions)[0] if surveys else _drawn(climb, rows, additions)
    current, each = climb.current[rows], row_numbers(rows)[:, None]
    strongest, count = climb.weakest_first(rows).flip(1), current.used.sum(1, keepdim=True).clamp(min=1)
    removed_slots = strongest.gather(1, (-1 - torch.arange(removals, device=arena.device)) % count)
    tweaked_slots = strongest.gather(1, torch.arange(tweaks, device=arena.device) % count)
    tweaked = _tweaked(climb, rows, current[each, tweaked_slots])

    old = current.positions.gather(1, torch.cat([removed_slots, tweaked_slots], 1))
    erased = Edits.empty(len(rows), added.positions.shape[1], arena.device).followed_by(
        Edits(old, arena.colors_at(rows, old))
    )
    painted = added.followed_by(Edits.empty(len(rows), removals, arena.device)).followed_by(tweaked.edits)
    gains = _gains(climb, rows, erased, painted).split([added.positions.shape[1], removals, tweaks], 1)

    worth = climb.worth[rows].scatter_reduce(1, removed_slots, -gains[1], "amax", include_self=False) * current.used
    best_tweaks = torch.zeros_like(worth).scatter_reduce(1, tweaked_slots, gains[2], "amax")
    row, at = ((gains[2] > 0) & (gains[2] == best_tweaks.gather(1, tweaked_slots))).nonzero(as_tuple=True)
    untied = last_per_row(row * climb.slots + tweaked_slots[row, at])
    row, at = row[untied], at[untied]
    current[row, tweaked_slots[row, at]] = tweaked[row, at]
    _attempt(climb, rows, current, worth, _swap_in(climb, current, worth + best_tweaks, added, gains[0]))


def screen_tokens(climb: Climb) -> None:
    """On a transformer a survey's own estimates are as good as windows, so its best pixels are tried together."""
    if len(rows := climb.arena.open(SURVEY_PASSES)):
        trial, worth = climb.current[rows], climb.worth[rows]
        new_worth = _swap_in(climb, trial, worth, *_surveyed(climb, rows, ADDITIONS + climb.slots))
        _attempt(climb, rows, trial, worth, new_worth)


def _surveyed(climb: Climb, rows: Tensor, count: int) -> tuple[Edits, Tensor]:
    """The first pixel of each of a survey's best groups, and the group's gain for each pixel."""
    climb.proposals.learn_greys(climb.current.edits)
    groups, gains = survey(climb, rows, count)
    return _first_pixels(groups), gains / (groups.positions != UNUSED).sum(2).clamp(min=1)


def _drawn(climb: Climb, rows: Tensor, count: int) -> Edits:
    proposals = climb.proposals
    groups = proposals.groups(rows, proposals.bandit.draw(len(rows), count), proposals.places(rows, count))
    return _first_pixels(groups)


def _first_pixels(groups: Edits) -> Edits:
    return Edits(groups.positions[..., 0], groups.colors[:, :, 0])


def _attempt(climb: Climb, rows: Tensor, trial: GroupedEdits, worth: Tensor, worth_if_kept: Tensor) -> None:
    before = climb.current_loss[rows]
    kept = climb.attempt(rows, trial, far=True) <= before
    climb.worth[rows] = torch.where(kept[:, None], worth_if_kept, worth)


def _tweaked(climb: Climb, rows: Tensor, pixels: GroupedEdits) -> GroupedEdits:
    def random(width: int) -> Tensor:
        return climb.random(*pixels.groups.shape, width)

    recolors = random(1)[..., 0] < RECOLOR_SHARE
    pixels = moved(climb, rows, pixels, pixels.used & ~recolors, random, farthest=SIDE - 1)
    return recolored(climb, rows, pixels, pixels.used & recolors, random)


def _gains(climb: Climb, rows: Tensor, first: Edits, second: Edits) -> Tensor:
    """How much the loss falls [rows, slots] if a slot of `first` and then the same slot of `second` is painted."""
    changes = Edits(torch.stack([first.positions, second.positions], 2), torch.stack([first.colors, second.colors], 2))
    logits, estimates = climb.arena.screen(rows, climb.current[rows].edits, changes, SIDE)
    losses = climb.loss(rows.repeat_interleave(estimates.shape[1]), estimates.flatten(0, 1)).view(len(rows), -1)
    return (climb.loss(rows, logits)[:, None] - losses).nan_to_num(0, 0, 0)


def _swap_in(climb: Climb, trial: GroupedEdits, worth: Tensor, added: Edits, gains: Tensor) -> Tensor:
    """Put the best additions into the trial's slots that are worth less, and return each slot's new worth."""
    width = climb.arena.images.shape[3]
    places = torch.stack([added.positions // width, added.positions % width], 2).float()
    better_nearby = ((torch.cdist(places, places) < NEAR) & (gains[:, None] > gains[..., None])).sum(2)
    gains = (DISCOUNT * gains * CROWDING**better_nearby).masked_fill(added.positions == UNUSED, -torch.inf)
    gains, best = gains.topk(min(gains.shape[1], climb.slots))
    lowest, slots = worth.topk(gains.shape[1], largest=False)
    row, at = (gains > lowest).nonzero(as_tuple=True)
    chosen, numbers = (row, best[row, at]), (climb.random(len(row)) * 4 * climb.slots).long()
    trial[row, slots[row, at]] = GroupedEdits(added.positions[chosen], added.colors[chosen], numbers)
    return worth.index_put((row, slots[row, at]), gains[row, at])
