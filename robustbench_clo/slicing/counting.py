"""Runs a batch's slices in order, and stops for each image once the slices that are left cannot change the answer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from robustbench_clo.core.threats import Pixels, Threat
from robustbench_clo.slicing.certificates import marked, tally, votes_of
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.rules import Rule

NO_EDIT = [Pixels(0)]


class VoteCount:
    """The logits of the slices that have run so far. Later questions about the same images build on them.

    Args:
        run: Takes images and the numbers [n, k] of their slices, or None for all, and returns logits [n, k, classes].
        images: The batch.
        partition: How the images are cut.
        least: The fewest slices that are worth a round, over all images.
    """

    def __init__(
        self, run: Callable[[Tensor, Tensor | None], Tensor], images: Tensor, partition: Partition, least: int
    ) -> None:
        self._run, self._images, self._partition, self._least = run, images, partition, least
        self._logits: Tensor | None = None
        self._counted = torch.zeros(len(images), dtype=torch.long)

    def complete(self) -> Tensor:
        """The logits [n, slices, classes] of all slices."""
        if self._logits is None:
            self._logits = self._run(self._images, None)
            self._counted[:] = len(self._partition)
            return self._logits
        return self._extend(self._pending.any(1), len(self._partition))

    @torch.no_grad()
    def winners(self, rule: Rule) -> Tensor:
        """Scores [n, classes] that are 1 for the winning class and 0 for the others."""
        logits = self._started()
        winners, undecided = torch.zeros_like(self._counted), torch.ones(len(logits), dtype=torch.bool)
        while True:
            found, is_complete = logits.cpu()[undecided], ~self._pending[undecided].any(1)
            leaders = tally(votes_of(found), found.shape[2]).argmax(1)
            winners[undecided] = torch.where(is_complete, rule.winners(found), leaders)
            undecided[undecided.clone()] = ~(is_complete | rule.proven(found, leaders, self._partition, NO_EDIT)[:, 0])
            if not undecided.any():
                return one_hot(winners.to(logits.device), logits)
            self._extend(undecided, -(-self._least // int(undecided.sum())))

    @torch.no_grad()
    def certified(self, rule: Rule, labels: Tensor, threats: Sequence[Threat]) -> Tensor:
        """Which labels win under every edit, as [n, threats] on the CPU."""
        logits, labels = self._started(), labels.cpu()
        proven = torch.zeros(len(labels), len(threats), dtype=torch.bool)
        undecided = torch.ones(len(labels), dtype=torch.bool)
        while True:
            found, pending = logits.cpu()[undecided], self._pending[undecided]
            question = labels[undecided], self._partition, threats
            proven[undecided] = rule.proven(found, *question)
            if not pending.any():
                return proven
            may_follow = rule.possible(found, pending, *question) & ~proven[undecided]
            undecided[undecided.clone()] = may_follow.any(1) & pending.any(1)
            if not undecided.any():
                return proven
            self._extend(undecided, -(-self._least // int(undecided.sum())))

    @property
    def _pending(self) -> Tensor:
        return torch.arange(len(self._partition)) >= self._counted[:, None]

    def _started(self) -> Tensor:
        """The logits of at least half of the slices, since no fewer can elect a class."""
        if self._logits is None:
            return self._extend(self._counted == 0, -(-len(self._partition) // 2))
        return self._logits

    def _extend(self, chosen: Tensor, step: int) -> Tensor:
        """Run up to `step` more slices of the chosen images."""
        pending = self._pending & (torch.arange(len(self._partition)) < self._counted[:, None] + step)
        lengths, device = pending.sum(1) * chosen, self._images.device
        for length in lengths[lengths > 0].unique().tolist():
            rows = (lengths == length).nonzero()[:, 0]
            slices = (self._counted[rows, None] + torch.arange(length)).to(device)
            logits = self._run(self._images[rows], slices)
            if self._logits is None:
                self._logits = logits.new_zeros(len(chosen), len(self._partition), logits.shape[2])
            self._logits[rows[:, None].to(device), slices] = logits
        self._counted += lengths
        assert self._logits is not None
        return self._logits


def one_hot(winners: Tensor, logits: Tensor) -> Tensor:
    """Scores [n, classes] that mark the winners of the slices' logits [n, slices, classes]."""
    return unless_nan(marked(winners, logits.shape[2]), logits)


def unless_nan(scores: Tensor, logits: Tensor) -> Tensor:
    """Give NaN if any slice's logits are not finite, so that it stops the run. That slice would vote for class 0."""
    return scores + (logits.detach() - logits.detach()).sum((1, 2))[:, None]
