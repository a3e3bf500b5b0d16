"""The ways in which `patch` improves each image's current patch."""

import torch
from torch import Tensor

from robustbench_clo.core.edits import Edits, corner_colors, row_numbers
from robustbench_clo.core.randomness import integers, uniform

from .climbs import Climbs, Patches

WINDOW_STEPS = 8
"""So many gradient steps are taken in a window around the patch, for each whole pass."""
SCREENED, COMBINED = 24, 4
"""So many recoloured rectangles are rated in windows, and at most so many of the best are then tried together."""
MOMENTUM = 0.5
STEP_DECAY = 0.95
"""The step size is multiplied by this after each step that did not help."""


def descend(climbs: Climbs) -> None:
    """Take a gradient step on the content of each patch."""
    descend_rows(climbs, climbs.rows())


def descend_rows(climbs: Climbs, rows: Tensor) -> None:
    arena = climbs.arena
    if passes := arena.window_passes(arena.patch.side, 2 * WINDOW_STEPS):
        affords = arena.remaining()[rows] > passes
        if affords.any():
            _descend_in_windows(climbs, rows[affords], passes)
        rows = rows[~affords]
    spent = arena.remaining()[rows] < 3  # no pass would be left to use a gradient
    if spent.any():
        climbs.attempt(rows[spent], climbs.ahead(rows[spent]))
    if not len(rows := rows[~spent]):
        return
    patches = climbs.ahead(rows)
    edits = arena.patch.edits(patches.corners, patches.contents)
    logits, gradients = arena.gradients(rows, edits, climbs.loss, edited_only=True)
    helped = torch.isin(rows, climbs.record(rows, patches, logits, passes=2))
    _step(climbs, rows, climbs.crop(gradients, patches.corners), helped)


def _descend_in_windows(climbs: Climbs, rows: Tensor, passes: int) -> None:
    """Score the patches in one whole pass, and take several steps on the gradients that their windows give."""
    arena, patches, lowest = climbs.arena, climbs.ahead(rows), climbs.current_loss[rows]

    def step(losses: Tensor, gradients: Tensor) -> Tensor:
        _step(climbs, rows, gradients, losses <= lowest)
        torch.minimum(lowest, losses, out=lowest)
        return climbs.next_contents[rows]

    edits = arena.patch.edits(patches.corners, patches.contents)
    climbs.record(rows, patches, arena.refine(rows, edits, patches.corners, climbs.loss, WINDOW_STEPS, step), passes)
    if len(rows := rows[(lowest < 0) & (arena.remaining()[rows] > 0)]):
        climbs.attempt(rows, climbs.ahead(rows))


def _step(climbs: Climbs, rows: Tensor, gradients: Tensor, helped: Tensor) -> None:
    climbs.step_size[rows[~helped]] *= STEP_DECAY
    slope = gradients.sign() * gradients.abs().sqrt()  # works better than the gradient or its sign alone
    slope /= slope.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
    momentum = climbs.momentum[rows]
    climbs.momentum[rows] = slope.lerp(momentum, MOMENTUM * momentum.flatten(1).any(1).view(-1, 1, 1, 1))
    step = climbs.step_size[rows].view(-1, 1, 1, 1) * climbs.momentum[rows]
    climbs.next_contents[rows] = (climbs.next_contents[rows] - step).clamp(0, 1)


def nudge(climbs: Climbs) -> None:
    """Move the patch a short way."""
    rows, arena = _parallel_rows(climbs), climbs.arena
    patches = climbs.current[rows]
    turns, lengths = uniform(arena.generator, 2, len(rows))
    shifts = torch.view_as_real(torch.polar(max(2.5, min(arena.patch.size) / 8) ** lengths, 2 * torch.pi * turns))
    climbs.attempt(rows, Patches(arena.patch.within(patches.corners + shifts.round().long()), patches.contents))


def reframe(climbs: Climbs) -> None:
    """Move the square by a pixel, and leave its content in place. The new edge repeats the old one."""
    rows, side = _parallel_rows(climbs), climbs.arena.patch.side
    patches = climbs.current[rows]
    turns = 2 * torch.pi * uniform(climbs.arena.generator, len(rows))
    corners = climbs.arena.patch.within(patches.corners + torch.stack([turns.sin(), turns.cos()], 1).round().long())
    moved = torch.arange(side, device=rows.device) + (corners - patches.corners)[..., None]
    y, x = moved.clamp(0, side - 1).unbind(1)
    contents = patches.contents.take_along_dim(y[:, None, :, None], 2).take_along_dim(x[:, None, None], 3)
    climbs.attempt(rows, Patches(corners, contents))


def recolor(climbs: Climbs) -> None:
    """Give a rectangle of the patch another corner colour."""
    rows = _parallel_rows(climbs)
    climbs.attempt(rows, _recolored(climbs, rows))


def screen(climbs: Climbs) -> None:
    """Rate many recoloured rectangles in a window around the patch, and try the best of them together."""
    arena, patch = climbs.arena, climbs.arena.patch
    passes = arena.window_passes(patch.side, SCREENED)
    if not len(rows := climbs.rows(passes + 1)):
        return
    each, patches = rows.repeat_interleave(SCREENED), climbs.current[rows]
    variants = _recolored(climbs, each)
    changes = patch.edits(variants.corners, variants.contents)
    changes = Edits(*(part.unflatten(0, (-1, SCREENED)) for part in (changes.positions, changes.colors)))
    logits, estimates = arena.screen(rows, patch.edits(patches.corners, patches.contents), changes, patch.side)
    gains = climbs.loss(rows, logits)[:, None] - climbs.loss(each, estimates.flatten(0, 1)).view(-1, SCREENED)
    gains, best = gains.topk(COMBINED)
    gains[:, 0] = torch.inf  # if none seems to gain, the estimates may be wrong about the best
    contents = patches.contents
    for rank in reversed(range(COMBINED)):  # where rectangles overlap, the best one wins
        variant = variants.contents[SCREENED * row_numbers(rows) + best[:, rank]]
        changed = (variant != patches.contents).any(1, keepdim=True) & (gains[:, rank] > 0).view(-1, 1, 1, 1)
        contents = torch.where(changed, variant, contents)
    climbs.attempt(rows, Patches(patches.corners, contents), passes + 1)


def _recolored(climbs: Climbs, rows: Tensor) -> Patches:
    patches, (inside, starts) = climbs.current[rows], _rectangles(climbs, rows)
    old = patches.contents[row_numbers(rows), :, starts[:, 0], starts[:, 1]] > 0.5
    colors = (old ^ corner_colors(integers(climbs.arena.generator, len(rows), low=1, high=8)).bool()).float()
    return Patches(patches.corners, torch.where(inside, colors[..., None, None], patches.contents))


def tint(climbs: Climbs) -> None:
    """Shift a rectangle's colours at random, or fade them into the image, since a defense may pass only mild ones."""
    rows, generator = _parallel_rows(climbs), climbs.arena.generator
    patches, (inside, _) = climbs.current[rows], _rectangles(climbs, rows)
    sizes, kinds, scales = uniform(generator, 3, len(rows), 1, 1, 1)
    steps = 0.06 * 10**sizes * (2 * uniform(generator, len(rows), 3, 1, 1) - 1)
    changes = patches.contents - climbs.clean_under(rows, patches.corners)
    steps = torch.where(kinds < 0.3, changes * (2 * scales - 1.2).clamp(min=-1), steps)
    climbs.attempt(rows, Patches(patches.corners, (patches.contents + steps * inside).clamp(0, 1)))


def _rectangles(climbs: Climbs, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Random rectangles as masks [rows, 1, side, side], and their top left corners. Older climbs get smaller ones."""
    generator, side = climbs.arena.generator, climbs.arena.patch.side
    largest = (0.7 * side / (1 + climbs.age[rows, None] / 10).sqrt()).clamp(min=1)
    lengths = (largest ** uniform(generator, len(rows), 2).sqrt()).round()
    starts = (uniform(generator, len(rows), 2) * (side - lengths + 1)).long()
    offsets = torch.arange(side, device=rows.device) - starts[..., None]
    down, across = ((offsets >= 0) & (offsets < lengths[..., None])).unbind(1)
    return (down[:, :, None] & across[:, None])[:, None], starts


def _parallel_rows(climbs: Climbs) -> Tensor:
    """The climbing rows, repeated to fill a batch. Late in a climb most trials fail, so parallel ones waste little."""
    rows = climbs.rows()
    return rows.repeat(max(1, min(climbs.arena.batch_size // len(rows), int(climbs.age[rows].median()) // 50)))
