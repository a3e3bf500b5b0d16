"""The state of `npixel`'s hill climb: each image's current pixels, what each one gains, and the edits tried so far."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers, to_bytes
from robustbench_clo.core.randomness import uniform
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.best_edits import NOISE_DECAY, last_per_row, lowest_per_row

from ..shared.loss import SoftMargin
from .proposals import Proposals

MIN_PROGRESS = 0.03
"""A gain counts as progress if it exceeds this share of the loss. A smaller one is kept, but delays no restart."""
PATIENCE, PATIENCE_PER_FURTHER_GROUP, PATIENCE_PER_FURTHER_PIXEL = 30, 60, 10
"""A climb restarts after this many trials without progress. More groups, and larger ones, get more trials."""
RUNNER_UP_SHARE, AFRESH_SHARE = 0.7, 0.4
"""The share of restarts that take the runner-up, and the share of the rest that drop all groups instead of half."""
SINGLE_MOVES_UP_TO = 16
"""With a larger budget, a trial changes many groups for as long as that succeeds."""
TRIED_BITS = 2**15
"""The size of each image's hash table of tried edits."""


@dataclass(frozen=True)
class GroupedEdits:
    """An edit for each row. Slots with equal numbers in `groups` were placed together, and move together."""

    positions: Tensor
    colors: Tensor
    groups: Tensor

    @property
    def edits(self) -> Edits:
        return Edits(self.positions, self.colors)

    @property
    def used(self) -> Tensor:
        return self.positions != UNUSED

    def __getitem__(self, rows: Tensor | tuple[Tensor, Tensor]) -> GroupedEdits:
        return GroupedEdits(self.positions[rows], self.colors[rows], self.groups[rows])

    def __setitem__(self, rows: Tensor | tuple[Tensor, Tensor], other: GroupedEdits) -> None:
        self.positions[rows], self.colors[rows], self.groups[rows] = other.positions, other.colors, other.groups

    def without(self, slots: Tensor) -> GroupedEdits:
        return GroupedEdits(self.positions.masked_fill(slots, UNUSED), self.colors, self.groups)


class Climb:
    def __init__(self, arena: Arena, loss: SoftMargin) -> None:
        self.arena, self.loss, self.proposals = arena, loss, Proposals(arena)
        rows, inherited, self.slots = row_numbers(arena.labels), arena.best, arena.threat.count
        self.current = GroupedEdits(inherited.positions, inherited.colors, _groups_of(inherited, arena.images.shape[3]))
        self.current_loss = loss(rows, loss.best_logits)
        self.total_gain = 0.0
        inherited_gain = loss(rows, loss.clean_logits) - self.current_loss
        self.worth = self.current.used * (inherited_gain / self.current.used.sum(1).clamp(min=1))[:, None]
        """An estimate of how much each slot's pixel lowers the loss."""
        self._failures, self._noise = torch.zeros_like(self.current_loss), arena.noise
        self._runner_up, self._runner_up_loss = self.current[rows], torch.full_like(self.current_loss, torch.inf)
        """The best rejected edit with a group in another place. Refining it may yet beat the current edit."""
        self._loss_at_progress = self.current_loss.clone()
        self._tried = rows.new_zeros(len(rows), TRIED_BITS, dtype=torch.bool)
        self.far_steps = torch.full_like(
            self.current_loss, max(1.0, self.slots / 8 * (self.slots > SINGLE_MOVES_UP_TO))
        )
        """How many groups a far trial replaces with new ones."""
        self.near_steps = torch.ones_like(self.current_loss)
        """How many pixels or groups a near trial nudges or recolours."""
        self.surveys_better, self.surveys_worse = 3, 0
        """How often a survey's best group did better than a random one, and how often worse."""

    @property
    def trust_in_surveys(self) -> float:
        """This rises from 0, if surveys do no better than chance, to 1, if they do better five times in eight."""
        return min(1, max(0, 8 * self.surveys_better / (self.surveys_better + self.surveys_worse) - 4))

    @property
    def free_slots(self) -> int:
        """The median number of pixels that the images under attack may still add."""
        free = (~self.current.used[self.arena.open()]).sum(1)
        return int(free.median()) if len(free) else 0

    def random(self, *shape: int) -> Tensor:
        return uniform(self.arena.generator, *shape)

    def for_each_group(self, pixels: GroupedEdits, width: int = 1) -> Tensor:
        """Random numbers [rows, slots, width] that are equal within a group."""
        return self.random(len(pixels.groups), 4 * self.slots, width).take_along_dim(pixels.groups[..., None], 1)

    def weakest_first(self, rows: Tensor) -> Tensor:
        """Each row's slots in the order of replacement: free slots first, then groups by their estimated worth."""
        worth, pixels = self.worth[rows], self.current[rows]
        uncertainty = 0.3 * worth.abs().mean(1, keepdim=True) + 1e-6
        guess: Tensor = worth + uncertainty * torch.special.ndtri(0.001 + 0.998 * self.for_each_group(pixels)[..., 0])
        return guess.masked_fill(~pixels.used, -torch.inf).argsort(dim=1, stable=True)

    def with_groups(self, rows: Tensor, new: Edits, order: Tensor | None = None) -> GroupedEdits:
        """The current edits, with as many of the groups [rows, groups, slots] as fit in place of the weakest pixels."""
        trial, order = self.current[rows], self.weakest_first(rows) if order is None else order
        numbers = (self.random(*new.positions.shape[:2], 1) * 4 * self.slots).long().expand_as(new.positions)
        used = new.positions != UNUSED
        used &= (used.sum(2).cumsum(1) <= self.slots)[..., None]
        row, slot = used.nonzero()[:, 0], (used.flatten(1).cumsum(1) - 1)[used.flatten(1)]
        where = row, order[row, slot]
        trial.positions[where], trial.colors[where] = new.positions[used], new.colors[used]
        trial.groups[where] = numbers[used]
        return trial

    def are_new(self, rows: Tensor, trial: GroupedEdits) -> Tensor:
        """Whether each trial is untried, going by its hash. On a random model, every trial counts as new."""
        return ~self._tried[rows, _hashes(trial)] | (self._noise[rows] > 0)

    def attempt(self, rows: Tensor, trial: GroupedEdits, far: bool) -> Tensor:
        """Score the trials, keep each row's best unless it is worse, and return their losses."""
        losses = self.loss(rows, self.loss.logits(rows, trial.edits, self.current_loss[rows]))
        self.record(rows, trial, losses, far)
        return losses

    def record(self, rows: Tensor, trial: GroupedEdits, losses: Tensor, far: bool) -> None:
        """Update the climb from scored trials, whose losses are NaN where no pass was left.

        `far` says whether the trials placed new groups, or only adjusted the current ones.
        """
        edits = self.arena.region.clipped(trial.edits.canonical())
        trial, before = GroupedEdits(edits.positions, edits.colors, trial.groups), self.current[rows]
        gains = self.current_loss[rows] - losses
        changed = (trial.positions != before.positions) | ((trial.colors != before.colors).any(2) & trial.used)
        counts = changed.sum(1).clamp(min=1)
        self._tried[rows, _hashes(trial)] = True
        self.count_failures(rows)
        if self.slots > SINGLE_MOVES_UP_TO:
            steps = self.far_steps if far else self.near_steps
            last = last_per_row(rows)
            steps[rows[last]] = (steps[rows] * torch.where(gains > 0, 1.3, 0.85))[last].clamp(1, self.slots / 4)
        if far:
            # A failed swap loses the old pixels' worth and gains that of the new ones, about half the average.
            failed = lowest_per_row(rows, losses, gains < 0)
            worth = self.worth[rows[failed]]
            seen = (-gains / counts)[failed] + worth.mean(1) / 2
            self.worth[rows[failed]] = worth.lerp(seen[:, None], 0.4 * (changed & before.used)[failed])
            failed = failed[losses[failed] < self._runner_up_loss[rows[failed]]]
            self._runner_up[rows[failed]], self._runner_up_loss[rows[failed]] = trial[failed], losses[failed]
        kept = lowest_per_row(rows, losses, gains >= 0)  # ties too, to cross plateaus
        rows, changed, gains, worth = rows[kept], changed[kept], gains[kept], self.worth[rows[kept]]
        self.current[rows], self.current_loss[rows] = trial[kept], losses[kept]
        shared = ((worth * changed).sum(1) + gains) / counts[kept]
        self.worth[rows] = worth = torch.where(changed, shared[:, None], worth) * trial.used[kept]
        progress = self._loss_at_progress[rows] - losses[kept]
        progressed = rows[progress > MIN_PROGRESS * losses[kept].abs() + self._noise[rows]]
        self._failures[progressed], self._loss_at_progress[progressed] = 0, self.current_loss[progressed]
        self.total_gain += float(gains.sum())

    def count_failures(self, rows: Tensor) -> None:
        counts = rows.bincount(minlength=len(self._failures))
        self._failures += counts
        self.current_loss += NOISE_DECAY * self._noise * counts

    def restart_stuck(self) -> None:
        """Restart the climbs that have made no progress for long. The arena keeps their best edits."""
        arena, size = self.arena, self.proposals.usual_size
        patience = PATIENCE + PATIENCE_PER_FURTHER_GROUP * max(0, self.slots / size - 1)
        patience = (patience + PATIENCE_PER_FURTHER_PIXEL * (size - 1)) * (4 if arena.labels_only else 1)
        if not len(rows := ((self._failures > patience) & (arena.remaining() > 0)).nonzero()[:, 0]):
            return
        start, draws = self.current[rows], self.random(2, len(rows))
        # With many groups, the runner-up differs in one of them, and would only lead back.
        to_runner_up = (draws[0] < RUNNER_UP_SHARE) & self._runner_up_loss[rows].isfinite() & (self.slots < 1.9 * size)
        afresh = ~to_runner_up & (draws[1] < AFRESH_SHARE)
        dropped = (self.for_each_group(start)[..., 0] < 0.5) | afresh[:, None]
        dropped[~(dropped & start.used).any(1)] = True
        start = start.without(dropped)
        start[to_runner_up] = self._runner_up[rows[to_runner_up]]
        self.loss.choose_rivals(rows[afresh])
        self.current[rows], self._failures[rows], self._runner_up_loss[rows] = start, 0, torch.inf
        self.worth[rows] *= start.used
        self._tried[rows[self._tried[rows].sum(1) > TRIED_BITS // 2]] = False
        logits, edited = self.loss.clean_logits[rows], start.used.any(1)
        if edited.any():
            to_beat = logits.new_full((int(edited.sum()),), torch.inf)
            logits[edited] = self.loss.logits(rows[edited], start.edits[edited], to_beat)
        self.current_loss[rows] = self._loss_at_progress[rows] = self.loss(rows, logits)


def _hashes(pixels: GroupedEdits) -> Tensor:
    """A hash of each edit that does not depend on the order of its slots."""
    red, green, blue = to_bytes(pixels.colors).long().unbind(2)
    codes = (pixels.positions << 24) + (red << 16) + (green << 8) + blue
    mixed = codes * 0x2545F4914F6CDD1D
    return (((mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D >> 40) * pixels.used).sum(1) % TRIED_BITS


def _groups_of(edits: Edits, width: int) -> Tensor:
    """Group an inherited edit's pixels: each joins the first pixel that lies within two rows and columns of it."""
    positions = edits.positions.cpu()  # a GPU would wait for each row
    groups = torch.arange(positions.shape[1]).repeat(len(edits), 1)
    for row in (positions != UNUSED).any(1).nonzero()[:, 0]:
        places = torch.stack([positions[row] // width, positions[row] % width], 1).float()
        groups[row] = (torch.cdist(places, places, torch.inf) <= 2).byte().argmax(1)
    return groups.to(edits.positions.device)
