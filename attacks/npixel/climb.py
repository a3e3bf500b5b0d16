"""The state of `npixel`'s hill climb: each image's current pixels, what each is worth, and what was tried."""

import torch
from torch import Tensor

from robustbench_clo.arena import Arena
from robustbench_clo.edits import CORNERS, UNUSED, Edits
from robustbench_clo.standings import lowest_per_row

from ..loss import SoftMargin

PROGRESS = 0.004
"""Of a pixel's average worth. A smaller fall of the loss is kept, but does not put off a restart."""
PATIENCE, PATIENCE_PER_FURTHER_PIXEL = 30, 60
"""Failed trials before a restart."""
CORNER_BITS = torch.tensor([4.0, 2.0, 1.0])


class Climb:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        rows = torch.arange(len(arena.labels))
        self.current = arena.best  # from the budget before, if any
        self.total_gain = 0.0
        self.loss = SoftMargin(arena)
        self._loss = self.loss(rows, arena.best_logits)
        used = self.current.positions != UNUSED
        inherited_gain = self.loss(rows, arena.clean_logits) - self._loss
        self._worth = used * (inherited_gain / used.sum(1).clamp(min=1))[:, None]
        self._failures = torch.zeros(len(rows))
        # A pixel was tried if its stamp is the image's epoch, so forgetting all trials is one increment.
        # With a budget of one there are no other pixels whose change could make a trial worth repeating.
        self._stamps = torch.zeros(len(rows), arena.pixels * len(CORNERS), dtype=torch.int16)
        self._epoch = torch.ones(len(rows), dtype=torch.int16)
        self._forgets = arena.threat.count > 1

    def weakest(self, rows: Tensor) -> Tensor:
        """A free slot of each row, or else one that seems to be worth little."""
        worth = self._worth[rows]
        doubt = 0.3 * worth.abs().mean(1, keepdim=True) + 1e-6
        guess = worth + doubt * torch.randn(worth.shape, generator=self.arena.generator)
        return guess.masked_fill(self.current.positions[rows] == UNUSED, -torch.inf).argmin(1)

    def any_pixel(self, rows: Tensor) -> tuple[Tensor, Edits]:
        """A random slot of each row, a used one if there is any, and its pixel."""
        used = self.current.positions[rows] != UNUSED
        slots = (torch.rand(used.shape, generator=self.arena.generator) + used).argmax(1)
        return slots, Edits(self.current.positions[rows, slots, None], self.current.colors[rows, slots, None])

    def contrasting(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Corner colours far from the image's own. Black and white are as common as among the pixels kept so far."""
        kept = self.current.colors[self.current.positions != UNUSED]
        greys = (kept.amax(1) == kept.amin(1)).sum()
        grey_share = ((greys + 7) / (len(kept) + 10)).clamp(0.1, 0.9)
        clean = self.arena.colors_at(rows, positions)
        draws = torch.rand(*positions.shape, 4, generator=self.arena.generator)
        grey = clean.mean(2, keepdim=True) < 0.45 + 0.1 * draws[..., :1]
        return torch.where(draws[..., 3:] < grey_share, grey, clean < 0.1 + 0.8 * draws[..., :3]).float()

    def attempt(self, rows: Tensor, slots: Tensor, choices: Edits, far: bool) -> None:
        """Put each row's first new choice into its slot, and keep the result unless it is worse."""
        trial, entries = self.current[rows], torch.arange(len(rows))
        codes = choices.positions * len(CORNERS) + (choices.colors.round() @ CORNER_BITS).long()
        corner = (choices.colors % 1 == 0).all(2)
        tried = corner & (self._stamps[rows[:, None], codes] == self._epoch[rows, None])
        taken = choices.positions[..., None] == trial.positions[:, None]
        taken[entries, :, slots] &= (choices.colors == trial.colors[entries, slots, None]).all(2)
        useless = tried | taken.any(2) | (choices.positions == UNUSED)
        useless[:, -1] = False
        pick = entries, useless.byte().argmin(1)
        replaces = trial.positions[entries, slots] != UNUSED
        trial.positions[entries, slots], trial.colors[entries, slots] = choices.positions[pick], choices.colors[pick]

        loss = self.loss(rows, self.arena.logits(rows, trial))
        gain = self._loss[rows] - loss  # NaN where the trial was not run
        stamped = corner[pick] & ~loss.isnan()
        self._stamps[rows[stamped], codes[pick][stamped]] = self._epoch[rows[stamped]]
        self._failures += rows.bincount(minlength=len(self._failures))
        if far:
            # A failed swap loses the pixel's worth, less that of its replacement: about half the average.
            failed = lowest_per_row(rows, loss, replaces & (gain < 0))
            seen = -gain[failed] + self._worth[rows[failed]].mean(1) / 2
            self._worth[rows[failed], slots[failed]] = self._worth[rows[failed], slots[failed]].lerp(seen, 0.4)
        kept = lowest_per_row(rows, loss, gain >= 0)  # ties too, to cross plateaus
        rows, slots, gain = rows[kept], slots[kept], gain[kept]
        self.current[rows], self._loss[rows] = trial[kept], loss[kept]
        self._worth[rows, slots] += gain
        self._failures[rows[gain > PROGRESS * self._worth[rows].abs().mean(1)]] = 0
        self._epoch[rows] += self._forgets
        self.total_gain += float(gain.sum())

    def restart_stuck(self) -> None:
        """Where nothing has helped for long, drop half the pixels and climb again. The arena keeps the best edit."""
        slots = self.arena.threat.count
        stuck = self._failures > PATIENCE + PATIENCE_PER_FURTHER_PIXEL * (slots - 1)
        rows = (stuck & (self.arena.remaining() > 0)).nonzero()[:, 0]
        if not len(rows):
            return
        dropped = torch.rand(len(rows), slots, generator=self.arena.generator).argsort(1) < slots / 2
        self.current.positions[rows] = self.current.positions[rows].masked_fill(dropped, UNUSED)
        self._worth[rows] *= ~dropped
        self._failures[rows] = 0
        self._epoch[rows] += self._forgets
        logits = self.arena.logits(rows, self.current[rows]) if slots > 1 else self.arena.clean_logits[rows]
        self._loss[rows] = self.loss(rows, logits)

    def try_every_corner(self) -> None:
        """Every one-pixel corner edit that has not been tried."""
        for codes in torch.randperm(self._stamps.shape[1], generator=self.arena.generator).split(64):
            rows = self.arena.open()
            row, column = (self._stamps[rows[:, None], codes] == 0).nonzero(as_tuple=True)
            new = codes[column, None]
            self.arena.margins(rows[row], Edits(new // len(CORNERS), CORNERS[new % len(CORNERS)]))
        self._stamps[:] = 1
