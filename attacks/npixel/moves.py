"""The moves of `npixel`: the ways in which it changes the edit of each image that is still under attack."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers
from robustbench_clo.search.arena import Arena

from .climb import SINGLE_MOVES_UP_TO, Climb, GroupedEdits
from .survey import SURVEY_PASSES, survey

type Move = Callable[[Climb], None]
type Random = Callable[[int], Tensor]
"""Returns the given number of uniform random values for each slot."""
type Change = Callable[[Climb, Tensor, GroupedEdits, Tensor, Random], GroupedEdits]
"""Takes the climb, some rows, their edits and a mask of the slots to change, and returns the new edits."""

CANDIDATES = 4
"""A near trial draws this many candidates, so that one of them is likely to be untried."""
BEST_PROBES = 5
"""A survey is followed by this many trials, and by one more for every two groups that the budget has room for."""
CHECKED_SHARE, CONVINCING_SURPLUS = 0.25, 12
"""At most this share of surveys is compared with a random group, until they were better this much more often."""
JUMPS = 6
"""A jump tries this many places for each image."""
DESCENT_STEPS = 4


def follow_survey(climb: Climb) -> None:
    """Move the weakest pixels to the places that a survey rates best."""
    if not len(rows := climb.arena.open(SURVEY_PASSES + BEST_PROBES + 1)):
        return
    climb.proposals.learn_greys(climb.current.edits)
    free = int((~climb.current.used[rows]).sum(1).median() / climb.proposals.usual_size)
    trials = BEST_PROBES + min(free, SINGLE_MOVES_UP_TO) // 2
    probes, _ = survey(climb, rows, trials * int(climb.far_steps[rows].max()))
    in_doubt = climb.total_gain and climb.surveys_better - climb.surveys_worse < CONVINCING_SURPLUS
    if in_doubt and (checked := climb.random(len(rows)) < min(CHECKED_SHARE, CONVINCING_SURPLUS / len(rows))).any():
        _check_against_chance(climb, rows[checked], probes[checked])
    first = rows.new_zeros(len(rows), 1)
    for _ in range(trials):
        steps = climb.far_steps[rows, None].long()
        ranks = first + torch.arange(int(steps.max()), device=rows.device)
        wanted, first = (ranks < first + steps) & (ranks < probes.positions.shape[1]), first + steps
        chosen = row_numbers(rows)[:, None], ranks * wanted
        groups = Edits(probes.positions[chosen].masked_fill(~wanted[..., None], UNUSED), probes.colors[chosen])
        trial = climb.with_groups(rows, groups)
        if (new := wanted[:, 0] & climb.are_new(rows, trial)).any():
            climb.attempt(rows[new], trial[new], far=True)


def _check_against_chance(climb: Climb, rows: Tensor, probes: Edits) -> None:
    """Try the survey's best group and a random one in the same slots, to learn whether the gradients mislead."""
    proposals, both = climb.proposals, rows.repeat(2)
    chance = proposals.groups(rows, proposals.bandit.draw(len(rows), 1), proposals.places(rows, 1))
    order = climb.weakest_first(rows)
    trials = climb.current[both]
    best = Edits(probes.positions[:, :1], probes.colors[:, :1])
    for half, groups in zip(row_numbers(both).chunk(2), (best, chance), strict=True):
        trials[half] = climb.with_groups(rows, groups, order)
    surveyed, drawn = climb.attempt(both, trials, far=True).chunk(2)
    climb.surveys_better += int((surveyed < drawn).sum())
    climb.surveys_worse += int((surveyed > drawn).sum())


def jump(climb: Climb) -> None:
    """Replace the weakest pixels with random groups. Several are tried in the same slots, so their gains compare."""
    arena, proposals = climb.arena, climb.proposals
    rows = _parallel_rows(arena, JUMPS)
    proposals.learn_greys(climb.current.edits)
    arms, order = proposals.bandit.draw(len(rows)), climb.weakest_first(rows).repeat_interleave(JUMPS, 0)
    each, steps = rows.repeat_interleave(JUMPS), climb.far_steps[rows.repeat_interleave(JUMPS), None].long()
    wanted = torch.arange(int(steps.max()), device=rows.device) < steps
    places = proposals.places(each, wanted.shape[1])
    groups = proposals.groups(each, arms.repeat_interleave(JUMPS)[:, None].expand_as(wanted), places)
    groups.positions[~wanted] = UNUSED
    losses = climb.attempt(each, climb.with_groups(each, groups, order), far=True).view(-1, JUMPS)
    gains = (losses.quantile(0.7, 1, keepdim=True) - losses) / steps.view_as(losses).sqrt()
    known = losses.isfinite().all(1)
    proposals.learn(rows[known], arms[known], groups.positions[:, 0, 0].view_as(losses)[known], gains[known])


def borrow(climb: Climb) -> None:
    """Replace the weakest pixels with a group from another image: what passed a filter there may pass it here."""
    arena = climb.arena
    rows, (height, width) = _parallel_rows(arena), arena.images.shape[2:]
    lenders = (climb.random(len(rows)) * len(arena.labels)).long()
    lent = climb.current[lenders]
    slots = _chosen(climb, lenders, lent, climb.for_each_group(lent)[..., 0], single=True)
    anchors = lent.positions.gather(1, slots.byte().argmax(1, keepdim=True))
    places = climb.proposals.places(rows, 1)
    y = (lent.positions // width - anchors // width + places[..., 0]).clamp(0, height - 1)
    positions = y * width + (lent.positions % width - anchors % width + places[..., 1]).clamp(0, width - 1)
    shifted = lent.colors - arena.colors_at(lenders, lent.positions) + arena.colors_at(rows, positions)
    colors = torch.where(climb.random(len(rows), 1, 1) < 0.5, lent.colors, shifted.clamp(0, 1))
    groups = Edits(positions.masked_fill(~slots, UNUSED)[:, None], colors[:, None])
    if (some := slots.any(1)).any():
        climb.attempt(rows[some], climb.with_groups(rows, groups)[some], far=True)


def join(climb: Climb) -> None:
    """Move a pixel, often the weakest, next to another and give it that colour, so that groups can take any shape."""

    def joined(rows: Tensor) -> GroupedEdits:
        pixels, entries = climb.current[rows], row_numbers(rows)
        hosts = (climb.random(*pixels.positions.shape) + pixels.used).argmax(1)
        beside = moved(climb, rows, pixels, pixels.used, lambda width: climb.random(len(rows), 1, width), farthest=1)
        weakest = climb.weakest_first(rows)
        own = torch.where(climb.random(len(rows)) < 0.5, weakest[:, 0], (climb.random(len(rows)) * climb.slots).long())
        pixels[entries, own] = beside[entries, hosts]
        return pixels

    _attempt_new(climb, joined)


def descend(climb: Climb) -> None:
    """Take a few gradient steps on the colours of all edited pixels."""
    arena = climb.arena
    rows = arena.open(2 * DESCENT_STEPS + 1)
    if not len(rows := rows[climb.current.used[rows].any(1)]):
        return
    trial, momentum = climb.current[rows], arena.images.new_zeros(())
    rates = 0.03 * 10 ** climb.random(len(rows), 1, 1)
    for step in range(DESCENT_STEPS):
        logits, gradients = arena.gradients(rows, trial.edits, climb.loss, edited_only=True)
        if step:
            climb.record(rows, trial, climb.loss(rows, logits), far=False)
        slopes = gradients.flatten(2).mT.take_along_dim(trial.positions.clamp(min=0)[..., None], 1)
        slopes = slopes.sign() * slopes.abs().sqrt() * trial.used[..., None]
        momentum = momentum / 2 + slopes / slopes.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
        trial = GroupedEdits(trial.positions, (trial.colors - rates * 0.8**step * momentum).clamp(0, 1), trial.groups)
    climb.attempt(rows, trial, far=False)


def moved(
    climb: Climb, rows: Tensor, pixels: GroupedEdits, slots: Tensor, random: Random, farthest: float = 0
) -> GroupedEdits:
    """Move the slots to a place nearby. Corner colours stay, and others mostly keep their offset from the image."""
    arena, (height, width) = climb.arena, climb.arena.images.shape[2:]
    length, turn, keeps = random(3).unbind(2)
    reach = farthest or 3 * max(1, min(height, width) / 64)
    shifts = torch.view_as_real(torch.polar(reach ** (length**2), 2 * torch.pi * turn)).round().long()
    y, x = pixels.positions // width + shifts[..., 0], pixels.positions % width + shifts[..., 1]
    positions = torch.where(slots, y.clamp(0, height - 1) * width + x.clamp(0, width - 1), pixels.positions)
    old, new = arena.colors_at(rows, pixels.positions), arena.colors_at(rows, positions)
    shifted = (pixels.colors % 1 != 0) & (keeps[..., None] < 0.6)
    colors = torch.where(shifted, (pixels.colors + new - old).clamp(0, 1), pixels.colors)
    return GroupedEdits(positions, colors, pixels.groups)


def recolored(climb: Climb, rows: Tensor, pixels: GroupedEdits, slots: Tensor, random: Random) -> GroupedEdits:
    """Flip a channel, or at times several: to the opposite corner, or to the other side of the image's own value."""
    draws, clean = random(3), climb.arena.colors_at(rows, pixels.positions)
    flipped = ((draws == draws.amin(2, keepdim=True)) | (draws < 0.2)) & slots[..., None]
    shifts = pixels.colors - clean
    mirrored = clean - torch.where(shifts < 0, -1, 1) * shifts.abs().amax(2, keepdim=True)
    is_corner = (pixels.colors % 1 == 0).all(2, keepdim=True)
    colors = torch.where(is_corner, 1 - pixels.colors, mirrored.clamp(0, 1))
    return GroupedEdits(pixels.positions, torch.where(flipped, colors, pixels.colors), pixels.groups)


def _tinted(climb: Climb, rows: Tensor, pixels: GroupedEdits, slots: Tensor, random: Random) -> GroupedEdits:
    """Take a random step in colour, or scale the change, which can bring it just under a defense's threshold."""
    draws, clean = random(6), climb.arena.colors_at(rows, pixels.positions)
    size, shifts = 0.04 * 12 ** draws[..., 3:4], pixels.colors - clean
    outward = shifts.sign() * torch.where(draws[..., 5:] < 0.75, 0.6, -0.6)
    steps = size * torch.where(draws[..., 4:5] < 0.4, outward * (draws[..., :3] < 0.7), 2 * draws[..., :3] - 1)
    return GroupedEdits(pixels.positions, (pixels.colors + steps * slots[..., None]).clamp(0, 1), pixels.groups)


def _change(change: Change, whole_groups: bool, climb: Climb) -> None:
    """Try a change on random pixels of each edit, or on random whole groups."""

    def changed(rows: Tensor) -> GroupedEdits:
        pixels = climb.current[rows]

        def random(width: int) -> Tensor:
            return climb.for_each_group(pixels, width) if whole_groups else climb.random(*pixels.groups.shape, width)

        return change(climb, rows, pixels, _chosen(climb, rows, pixels, random(1)[..., 0]), random)

    _attempt_new(climb, changed)


def _chosen(climb: Climb, rows: Tensor, pixels: GroupedEdits, draws: Tensor, single: bool = False) -> Tensor:
    """Mask the used slots with the lowest random draw. Unless `single`, add more as the row's `near_steps` grows."""
    draws = draws.masked_fill(~pixels.used, 2)
    further = 0 if single else (climb.near_steps[rows, None] - 1) / climb.slots
    return ((draws == draws.amin(1, keepdim=True)) | (draws < further)) & pixels.used


def _attempt_new(climb: Climb, draw: Callable[[Tensor], GroupedEdits]) -> None:
    """Try each row's first untried candidate. A row that has none spends no pass."""
    rows = _parallel_rows(climb.arena)
    drawn = rows.repeat_interleave(CANDIDATES)
    trials = draw(drawn)
    usable = trials.used.any(1) & climb.arena.region.allows(trials.positions).all(1)
    new, first = (climb.are_new(drawn, trials) & usable).view(-1, CANDIDATES).max(1)
    climb.count_failures(rows[~new])
    if new.any():
        climb.attempt(rows[new], trials[(CANDIDATES * row_numbers(rows) + first)[new]], far=False)


def _parallel_rows(arena: Arena, trials: int = 1) -> Tensor:
    """The open rows, repeated to fill a batch. Late in a search most trials fail, so parallel ones waste little."""
    rows = arena.open()
    return rows.repeat(max(1, min(arena.batch_size // len(rows), int(arena.passes[rows].min()) // 100) // trials))


nudge, shift = (partial(_change, moved, whole) for whole in (False, True))
recolor, recolor_group = (partial(_change, recolored, whole) for whole in (False, True))
tint, tint_group = (partial(_change, _tinted, whole) for whole in (False, True))
DELAYS: dict[Move, float] = {jump: JUMPS, descend: 2 * DESCENT_STEPS, borrow: 1, tint: 1, tint_group: 1, join: 1}
"""Costly or rarely useful moves wait this many passes, since most images of a weak model break in the first few."""
