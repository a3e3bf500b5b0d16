"""Counts the passes that an attack spends on each image, and notes when each image broke."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from robustbench_clo.core.edits import row_numbers
from robustbench_clo.search.best_edits import BestEdits
from robustbench_clo.search.verifier import Outcome


class PassCounter:
    def __init__(self, best: BestEdits, attacked: Tensor, queries: int, report: Callable[[float], None]) -> None:
        """`attacked` masks the images that get passes. `report` is called with the fraction of all passes spent."""
        self._best, self.attacked, self._report = best, attacked, report
        self.queries = self._all_queries = queries
        self.stage_name = ""
        self.passes = torch.zeros_like(attacked, dtype=torch.long)
        self._before_stage, self.found_at = self.passes.clone(), self.passes.clone()
        self._limits = torch.full_like(self.passes, queries)
        self.found_in = [""] * len(attacked)
        self.midway_margin = best.margins.clone()
        """Each image's best margin after half of its passes."""

    def remaining(self) -> Tensor:
        return (self._limits - self.passes) * self._undecided()

    @contextmanager
    def stage(self, name: str, queries: int) -> Iterator[None]:
        """Inside the block, `passes` counts from zero and each image has at most `queries` passes."""
        outer, spent = (self.stage_name, self._before_stage, self.queries, self._limits), self.passes
        self._limits = self.remaining().clamp(max=queries)
        self.stage_name, self._before_stage, self.queries = name, self._before_stage + spent, int(self._limits.max())
        self.passes = torch.zeros_like(spent)
        try:
            yield
        finally:
            self.stage_name, self._before_stage, self.queries, self._limits = outer
            self.passes += spent

    def charge(self, rows: Tensor, cost: int) -> Tensor:
        """Spend passes on as many entries of `rows` as their images can afford, and return those entries' indices."""
        ranked, order = rows.sort(stable=True)
        occurrence = torch.empty_like(rows)
        occurrence[order] = row_numbers(rows) + 1 - torch.searchsorted(ranked, ranked)
        paid = (occurrence * cost <= self.remaining()[rows]).nonzero()[:, 0]
        first_half = (2 * (self._before_stage + self.passes) <= self._all_queries) & (self.passes < self._limits)
        self.midway_margin = torch.where(first_half, self._best.margins, self.midway_margin)
        self.passes += cost * rows[paid].bincount(minlength=len(self.passes))
        left = (self._all_queries - self._before_stage - self.passes) * self._undecided()
        self._report(1 - float(left.float().mean()) / self._all_queries)
        return paid

    def stop(self, images: Tensor, midway_margins: Tensor) -> None:
        """Take the remaining passes of this stage from the masked images, which had these margins midway."""
        self._limits = torch.where(images, self.passes, self._limits)
        self.midway_margin = torch.where(images, midway_margins, self.midway_margin)

    def note_broken(self, rows: Tensor) -> None:
        """Record the passes and the stage at which these images were first misclassified."""
        self.found_at[rows] = (self._before_stage + self.passes)[rows]
        for row in rows.tolist():
            self.found_in[row] = self.stage_name

    def _undecided(self) -> Tensor:
        return self.attacked & (self._best.outcomes != Outcome.SUCCESS)
