"""The loss that our searches minimise."""

import torch
from torch import Tensor

from robustbench_clo.core.edits import Edits
from robustbench_clo.core.randomness import uniform
from robustbench_clo.search.arena import Arena

SOFTNESS = 0.05
"""The temperature, as a share of the clean logits' spread, so that a model's scale does not matter."""
NEAREST_RIVALS, SINGLE_RIVAL_AFTER = 9, 600
"""After this many passes, a restart may aim at a single one of the classes with the highest clean logits."""


class SoftMargin:
    """The margin over a soft maximum of the rival classes, so that progress toward any near class counts."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.clean_logits, self.best_logits = arena.clean_logits, arena.best_logits
        spread = arena.clean_logits.amax(1) - arena.clean_logits.median(1).values
        self._temperature = (SOFTNESS * spread).clamp(min=1e-6)
        self._excluded = torch.zeros_like(arena.clean_logits)

    def __call__(self, rows: Tensor, logits: Tensor) -> Tensor:
        return self.against_all(rows, logits + self._excluded[rows])

    def against_all(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The loss against all classes, also for rows that `choose_rivals` has aimed at a single one."""
        targets = self._arena.targets
        own = (self._arena.labels if targets is None else targets)[rows, None]
        temperature, others = self._temperature[rows], logits.scatter(1, own, -torch.inf)
        margin = logits.gather(1, own)[:, 0] - temperature * (others / temperature[:, None]).logsumexp(1)
        return margin if targets is None else -margin

    def logits(self, rows: Tensor, edits: Edits, to_beat: Tensor) -> Tensor:
        """Try the edits. A subclass may return inexact logits where the loss is not below `to_beat`."""
        return self._arena.logits(rows, edits)

    def choose_rivals(self, rows: Tensor) -> None:
        """Late in a search, aim some rows at a single near class, since the nearest is not always the easiest."""
        arena = self._arena
        if arena.targets is None:
            scores = arena.clean_logits[rows].scatter(1, arena.labels[rows, None], -torch.inf)
            nearest = scores.topk(min(NEAREST_RIVALS, scores.shape[1] - 1)).indices
            draws = uniform(arena.generator, 2, len(rows), 1)
            rivals = nearest.gather(1, (nearest.shape[1] * draws[0] ** 1.5).long())
            share = 0.5 * (arena.passes[rows, None] / SINGLE_RIVAL_AFTER - 1).clamp(0, 1)
            only = torch.full_like(scores, -torch.inf).scatter(1, rivals, 0)
            self._excluded[rows] = torch.where(draws[1] < share, only, 0)
