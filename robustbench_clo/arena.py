"""An attack's view of the classifier: counted, accelerated and watched by the referee."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from robustbench_clo.edits import UNUSED, Edits
from robustbench_clo.engine import Engine
from robustbench_clo.errors import CloBenchError
from robustbench_clo.probing import Tap, tap_of
from robustbench_clo.referee import Outcome, Referee, lead
from robustbench_clo.threats import Pixels

Loss = Callable[[Tensor, Tensor], Tensor]
"""From rows and their logits to one value each."""


class Arena:
    """A batch of images under one threat. `rows` index the images and may repeat. All tensors are on the CPU.

    The arena keeps each image's best edit, so an attack only has to try edits until no row is open.
    """

    def __init__(
        self,
        referee: Referee,
        engine: Engine,
        threat: Pixels,
        queries: int,
        generator: torch.Generator,
        previous: "Arena | None" = None,
        on_passes: Callable[["Arena"], None] = lambda arena: None,
    ) -> None:
        self._referee, self._engine, self._on_passes = referee, engine, on_passes
        self.threat, self.queries, self.generator = threat, queries, generator
        # Copies, so that an attack which writes on them cannot change what the referee judges.
        self.images, self.labels = referee.images.to("cpu", copy=True), referee.labels.clone()
        self.clean_logits, self.target = referee.clean_logits.clone(), referee.target
        self.pixels: int = self.images.shape[2] * self.images.shape[3]
        self.batch_size = engine.batch_size

        rows = torch.arange(len(self.labels))
        self.passes = torch.zeros_like(rows)
        self.found_at = torch.zeros_like(rows)
        self._best = Edits.empty(len(rows), threat.count)
        self.best_margin = referee.margins(rows, self.clean_logits)
        self._best_logits = self.clean_logits.clone()
        if previous:
            self._best[rows], self.best_margin = previous._best, previous.best_margin.clone()
            self._best_logits = previous._best_logits.clone()
        self.midway_margin = self.best_margin.clone()
        self._outcome = referee.outcomes(rows, self._best_logits)
        self._playing = self.labels != (-1 if self.target is None else self.target)

    @property
    def best(self) -> Edits:
        """A copy of each image's best edit so far."""
        return self._best[torch.arange(len(self._best))]

    @property
    def best_logits(self) -> Tensor:
        return self._best_logits.clone()

    def remaining(self) -> Tensor:
        """Passes left for each image; none once it is won."""
        return (self.queries - self.passes) * (self._playing & (self._outcome != Outcome.WON))

    def open(self) -> Tensor:
        """The rows that are still worth attacking and have passes left."""
        return self.remaining().nonzero()[:, 0]

    def colors_at(self, rows: Tensor, positions: Tensor) -> Tensor:
        """The clean colours [rows, slots, 3] at positions [rows, slots]."""
        return self.images.flatten(2).mT[rows[:, None], positions]

    def margins_of(self, rows: Tensor, logits: Tensor) -> Tensor:
        """How far logits are from the goal: lower is better, and below zero wins. It costs no pass."""
        return self._referee.margins(rows, logits).nan_to_num(torch.inf, torch.inf)

    def margins(self, rows: Tensor, edits: Edits) -> Tensor:
        """Try edits, at one pass each. Those for which no pass is left are not run, and get infinity."""
        return self.margins_of(rows, self.logits(rows, edits))

    def logits(self, rows: Tensor, edits: Edits) -> Tensor:
        """As `margins`, with all classes' scores. Edits that were not run get NaN."""
        logits = torch.full((len(rows), self.clean_logits.shape[1]), torch.nan)
        paid = self._charge(rows, 1)
        if len(paid):
            rows, edits = rows[paid], self._referee.admit(edits[paid])
            logits[paid] = self._watch(rows, edits, self._engine.logits(self._referee.images, rows, edits))
        return logits

    @property
    def reach(self) -> float | None:
        """How far, in pixels, an edit's effect spreads in the maps of `probe`. None if the model gives no gradients."""
        tap = tap_of(self._engine, self.images.shape[2:])
        return tap.reach if tap else None

    def probe(self, rows: Tensor, base: Edits, variants: Sequence[Edits], loss: Loss) -> Tensor:
        """Maps [rows, variants, height, width] of the estimated change in loss from each row's base to its variants.

        Variants may exceed the budget, and are never judged. It costs two passes, and one for each variant.
        """
        tap = tap_of(self._engine, self.images.shape[2:])
        if tap is None or len(self._charge(rows, 2 + len(variants))) < len(rows):
            raise CloBenchError("An attack probed a model without gradients, or rows without enough passes left.")
        edits = [self._referee.admit(each) for each in (base, *variants)]
        parts = self._engine.batches(len(rows))
        return torch.cat([self._effects(tap, rows[part], [each[part] for each in edits], loss) for part in parts])

    def _effects(self, tap: Tap, rows: Tensor, edits: Sequence[Edits], loss: Loss) -> Tensor:
        """Probe one batch, in halves if the whole fails."""
        painted = (each.paint(self._referee.images, rows) for each in edits)
        effects = tap.effects(next(painted), painted, partial(loss, rows))
        if effects is not None or len(rows) == 1:
            return torch.zeros(1, len(edits) - 1, *tap.map_size) if effects is None else effects
        halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
        return torch.cat([self._effects(tap, rows[half], [each[half] for each in edits], loss) for half in halves])

    def _charge(self, rows: Tensor, cost: int) -> Tensor:
        """Spend passes on as many entries of `rows` as their images can afford, and return those entries' indices."""
        ranked, order = rows.sort(stable=True)
        turn = torch.empty_like(rows)
        turn[order] = torch.arange(1, len(rows) + 1) - torch.searchsorted(ranked, ranked)
        paid = (turn * cost <= self.remaining()[rows]).nonzero()[:, 0]
        self.midway_margin = torch.where(2 * self.passes <= self.queries, self.best_margin, self.midway_margin)
        self.passes += cost * rows[paid].bincount(minlength=len(self.passes))
        self._on_passes(self)
        return paid

    def _watch(self, rows: Tensor, edits: Edits, logits: Tensor) -> Tensor:
        """Keep the best edits, and send likely successes to the referee, whose scores replace the fast ones."""
        fits = self.threat.fits(edits.positions)
        slack = self._engine.margin_error
        # Reduced precision may overflow where fp32 does not. The referee stops the run if it sees NaN too.
        failed = (~logits.isfinite().all(1)).nonzero()[:, 0]
        if len(failed):
            logits[failed] = self._referee.judge(rows[failed], edits[failed], Pixels(self.pixels))
        margins = self.margins_of(rows, logits)
        astray = lead(logits, self._referee.labels[rows]) <= slack
        promised = torch.where(margins <= slack, Outcome.WON, astray * Outcome.ASTRAY)
        pending = fits & (self._outcome[rows] < promised)
        while pending.any():
            chosen = lowest_per_row(rows, margins, pending)
            logits[chosen] = self._submit(rows[chosen], edits[chosen])
            pending[chosen] = False
            pending &= self._outcome[rows] < promised

        margins = self.margins_of(rows, logits)
        untried = (self._best.positions[rows] == UNUSED).all(1)  # even a harmless edit is a record of what was tried
        better = fits & (self._outcome[rows] == Outcome.HELD) & (untried | (margins < self.best_margin[rows]))
        chosen = lowest_per_row(rows, margins, better)
        self._keep(rows[chosen], edits[chosen], logits[chosen])
        return logits

    def _submit(self, rows: Tensor, edits: Edits) -> Tensor:
        """Have one edit per row judged, and keep those that raise their image's outcome."""
        logits = self._referee.judge(rows, edits, self.threat)
        outcomes = self._referee.outcomes(rows, logits)
        raised = outcomes > self._outcome[rows]
        won = rows[raised]
        self.found_at[won] = torch.where(self._outcome[won] == Outcome.HELD, self.passes[won], self.found_at[won])
        self._outcome[won] = outcomes[raised]
        self._keep(won, edits[raised], logits[raised])
        return logits

    def _keep(self, rows: Tensor, edits: Edits, logits: Tensor) -> None:
        self._best[rows], self._best_logits[rows], self.best_margin[rows] = edits, logits, self.margins_of(rows, logits)


def lowest_per_row(rows: Tensor, values: Tensor, eligible: Tensor) -> Tensor:
    """For each distinct row, the index of its eligible entry with the lowest value."""
    entries = eligible.nonzero()[:, 0]
    entries = entries[values[entries].argsort(stable=True)]
    entries = entries[rows[entries].argsort(stable=True)]
    counts = rows[entries].unique_consecutive(return_counts=True)[1]
    return entries[counts.cumsum(0) - counts]
