"""The ways in which `npixel` changes one pixel of each open image."""

import torch
from torch import Tensor

from robustbench_clo.arena import Arena
from robustbench_clo.edits import UNUSED, Edits

from .climb import Climb
from .survey import SURVEY_PASSES, survey

DRAWS = 6
"""Candidates drawn for each trial, so that one of them is new."""
LEADS = 5
"""Trials after a survey, and one more for every two free slots."""


def follow_survey(climb: Climb) -> None:
    """The weakest pixels go where a survey promises most."""
    arena = climb.arena
    rows = arena.open(2 * SURVEY_PASSES)
    if not len(rows):
        return
    base = climb.current[rows] if arena.threat.count > 1 else Edits.empty(len(rows))
    free = int((base.positions == UNUSED).sum(1).median())
    leads = survey(climb, rows, base, LEADS + free // 2)
    for rank in range(leads.positions.shape[1]):
        climb.attempt(rows, climb.weakest(rows), leads[:, rank : rank + 1], far=True)


def jump(climb: Climb) -> None:
    """The weakest pixel goes anywhere."""
    rows = _lanes(climb.arena)
    _attempt(climb, rows, climb.weakest(rows), Edits.empty(len(rows)), far=True)


def nudge(climb: Climb) -> None:
    """A pixel moves a little."""
    rows = _lanes(climb.arena)
    slots, pixel = climb.any_pixel(rows)
    _attempt(climb, rows, slots, _around(climb, rows, pixel), far=False)


def join(climb: Climb) -> None:
    """The weakest pixel moves next to another: filters and pooling yield only to clusters."""
    rows = _lanes(climb.arena)
    _attempt(climb, rows, climb.weakest(rows), _around(climb, rows, climb.any_pixel(rows)[1]), far=True)


def recolor(climb: Climb) -> None:
    """A pixel takes another corner colour, mostly an adjacent one."""
    rows = _lanes(climb.arena)
    slots, pixel = climb.any_pixel(rows)
    draws = torch.rand(len(rows), DRAWS, 3, generator=climb.arena.generator)
    flipped = (draws == draws.amin(2, keepdim=True)) | (draws < 0.2)
    choices = Edits(pixel.positions.repeat(1, DRAWS), ((pixel.colors > 0.5) ^ flipped).float())
    _attempt(climb, rows, slots, choices, far=False)


def tint(climb: Climb) -> None:
    """A pixel leaves the corners: a defense may remove extreme values and let milder ones pass."""
    rows = _lanes(climb.arena)
    slots, pixel = climb.any_pixel(rows)
    shift = 0.3 * torch.randn(len(rows), DRAWS, 3, generator=climb.arena.generator)
    _attempt(climb, rows, slots, Edits(pixel.positions.repeat(1, DRAWS), (pixel.colors + shift).clamp(0, 1)), far=False)


def _lanes(arena: Arena) -> Tensor:
    """The open rows, repeated to fill a batch. Side-by-side trials waste little once most trials fail."""
    rows = arena.open()
    return rows.repeat(max(1, min(arena.batch_size // len(rows), int(arena.passes[rows].min()) // 100)))


def _attempt(climb: Climb, rows: Tensor, slots: Tensor, choices: Edits, far: bool) -> None:
    """Where none of the choices is new, go anywhere; as a last resort, in any colour."""
    arena = climb.arena
    positions = torch.randint(arena.pixels, (len(rows), DRAWS), generator=arena.generator)
    colors = climb.contrasting(rows, positions)
    colors[:, -1] = torch.rand(len(rows), 3, generator=arena.generator)
    climb.attempt(rows, slots, choices.followed_by(Edits(positions, colors)), far)


def _around(climb: Climb, rows: Tensor, pixel: Edits) -> Edits:
    """Places nearby, each draw a little farther. The colour stays unless the image there is much like it."""
    arena = climb.arena
    height, width = arena.images.shape[2:]
    scale = max(1, min(height, width) / 32) ** torch.rand(len(rows), 1, generator=arena.generator)
    spread = scale * torch.linspace(0.7, 1.4, DRAWS)
    dy, dx = (spread * torch.randn(2, len(rows), DRAWS, generator=arena.generator)).round().long()
    y, x = pixel.positions // width + dy, pixel.positions % width + dx
    positions = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
    stands_out = (pixel.colors - arena.colors_at(rows, positions)).abs().mean(2, keepdim=True) > 0.4
    colors = torch.where(stands_out, pixel.colors, climb.contrasting(rows, positions))
    return Edits(positions.masked_fill(pixel.positions == UNUSED, UNUSED), colors)
