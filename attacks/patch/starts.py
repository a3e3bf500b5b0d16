"""Where the climbs of `patch` begin, and when they end."""

import torch
from torch import Tensor

from robustbench_clo.core.edits import Edits, row_numbers
from robustbench_clo.core.randomness import integers, uniform

from ..shared.lattices import Lattices, reach_of
from ..shared.palettes import Palette, draw_colors
from .climbs import STEP_SIZE, Climbs, Patches

LATTICES, BEST_PROBES, GUESSES = 3, 5, 10
"""A new climb tries a survey's `BEST_PROBES` best places, or without gradients `GUESSES` random ones."""
LENDERS = 8
"""A start borrows its content from one of this many most promising images."""
FRESH_SHARE, VARIED_SHARE, VARIED_AFTER = 0.25, 0.15, 150
"""The shares of starts that borrow nothing: fresh ones are noise in corner colours, and varied ones use any palette.

The varied share is reached only after `VARIED_AFTER` passes, since a weak model breaks sooner without such starts.
"""


def restart(climbs: Climbs, surveys: bool, shortest: int) -> None:
    """Replace the climbs that are too slow, once there are enough of them to fill batches."""
    arena, rows = climbs.arena, climbs.rows(passes=1 + 2 * LATTICES + BEST_PROBES)
    passes, loss = arena.passes[rows], climbs.current_loss[rows]
    age = climbs.age[rows] / (4 if arena.labels_only else 1)
    # The longer the search has run, the more time each climb gets, and an image's best climb gets most.
    slow = climbs.pace[rows] * (10 + passes / 2) <= loss.abs()
    slow &= (age >= shortest + passes / 20) & ((loss > climbs.best_loss[rows]) | (age >= 0.3 * passes))
    if not slow.any() or slow.sum() < min(arena.batch_size / 2, len(rows) / 3):
        return
    rows = rows[slow]
    climbs.step_size[rows] = STEP_SIZE * 4 ** (uniform(arena.generator, len(rows)) - 0.4)
    climbs.loss.choose_rivals(rows)
    climbs.begin(rows, borrowed := borrow(climbs, rows))
    climbs.attempt(rows, borrowed)
    if len(rows := rows[arena.remaining()[rows] > 0]):
        for probe in _survey(climbs, rows) if surveys else _guesses(climbs, rows):
            climbs.attempt(rows, probe)
    climbs.age[rows], climbs.pace[rows] = 0, 0


def borrow(climbs: Climbs, rows: Tensor) -> Patches:
    """For each row, the most promising untried patch of another image, or else noise in the middle of the image."""
    arena = climbs.arena
    middle = (arena.patch.places - 1).to(arena.device).repeat(len(rows), 1) // 2
    corners = arena.patch.random_corners(len(rows), arena.generator) if arena.threat.region else middle
    patches = Patches(corners, _noise(climbs, len(rows)))
    lenders, losses = _predicted_losses(climbs, rows)
    if len(lenders):
        loss, choice = losses.masked_fill(climbs.borrowed[rows[:, None], lenders], torch.inf).min(1)
        found = loss.isfinite().nonzero()[:, 0]
        patches[found] = climbs.best[lenders[choice[found]]]
        climbs.borrowed[rows[found], lenders[choice[found]]] = True
    return patches


def _predicted_losses(climbs: Climbs, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The images that can lend a patch, and the loss [rows, lenders] that each patch is expected to give.

    A patch is assumed to shift the borrower's logits as it shifted the lender's.
    """
    arena, clean = climbs.arena, climbs.loss.clean_logits
    lenders = climbs.best_loss.isfinite().nonzero()[:, 0]
    affordable = max(LENDERS, 2**21 // (len(rows) * clean.shape[1]))
    lenders = lenders[torch.randperm(len(lenders), generator=arena.generator, device=arena.device)[:affordable]]
    logits = clean[rows, None] + (climbs.best_logits - clean)[lenders]
    losses = climbs.loss(rows.repeat_interleave(len(lenders)), logits.flatten(0, 1))
    return lenders, losses.view(len(rows), len(lenders))


def _fill(climbs: Climbs, rows: Tensor, corners: Tensor) -> Patches:
    """Patches at the corners [rows, places, 2], filled with noise or with a promising patch of another image."""
    generator = climbs.arena.generator
    lenders, losses = _predicted_losses(climbs, rows)
    ranked = lenders[losses.argsort(1)[:, :LENDERS]]
    picks = integers(generator, *corners.shape[:2], high=ranked.shape[1])
    lent = climbs.best[ranked.gather(1, picks).flatten()]
    corners = corners.flatten(0, 1)
    each, draws = rows.repeat_interleave(len(corners) // len(rows)), uniform(generator, len(corners))
    varied = draws < VARIED_SHARE * (climbs.arena.passes[each] / VARIED_AFTER).clamp(max=1)
    fresh = varied | (draws > 1 - FRESH_SHARE)
    # Strided layers see a pattern as another one if it shifts by an odd number of pixels.
    corners = climbs.arena.patch.within(corners + (lent.corners - corners) % 2 * ~fresh[:, None])
    contents = torch.where(varied.view(-1, 1, 1, 1), _varied(climbs, each, corners), _noise(climbs, len(corners)))
    return Patches(corners, torch.where(fresh.view(-1, 1, 1, 1), contents, lent.contents))


def _varied(climbs: Climbs, rows: Tensor, corners: Tensor) -> Tensor:
    """Contents in any palette. Some change only a few pixels of the square, which the threat also allows."""
    generator, clean = climbs.arena.generator, climbs.clean_under(rows, corners)
    palettes = integers(generator, len(rows), high=len(Palette))
    contents = draw_colors(clean.flatten(2).mT, palettes, 0.5, generator).mT.reshape(clean.shape)
    density = 0.1 + 3 * uniform(generator, len(rows), 1, 1, 1)
    return torch.where(uniform(generator, *clean[:, :1].shape) < density, contents, clean)


def _survey(climbs: Climbs, rows: Tensor) -> list[Patches]:
    """The most promising of many patches, which are rated a whole lattice at a time."""
    arena, patch = climbs.arena, climbs.arena.patch
    lattices = Lattices.draw(arena, len(rows), LATTICES, patch.side, patch.side + 1.3 * reach_of(arena))
    probes = _fill(climbs, rows, lattices.corners)
    edits = patch.edits(probes.corners, probes.contents)
    edits = Edits(edits.positions.view(len(rows), -1, patch.count), edits.colors.reshape(len(rows), -1, patch.count, 3))
    promises = lattices.gains(arena, rows, Edits.empty(len(rows), 0, arena.device), edits, climbs.loss)
    ranks = promises.argsort(1, descending=True)[:, :BEST_PROBES]
    return [probes[row_numbers(rows) * promises.shape[1] + rank] for rank in ranks.T]


def _guesses(climbs: Climbs, rows: Tensor) -> list[Patches]:
    corners = climbs.arena.patch.random_corners(len(rows) * GUESSES, climbs.arena.generator)
    guesses = _fill(climbs, rows, corners.view(len(rows), GUESSES, 2))
    return [guesses[column] for column in row_numbers(corners).view(-1, GUESSES).T]


def _noise(climbs: Climbs, count: int) -> Tensor:
    """Random contents in corner colours. Half of the patches use only black and white."""
    side, generator = climbs.arena.patch.side, climbs.arena.generator
    draws = uniform(generator, count, 3, side, side).round()
    return torch.where(uniform(generator, count, 1, 1, 1) < 0.5, draws[:, :1], draws)
