"""The voting rules, each with its certificate. docs/certifying.md has the arguments.

Logits are [n, slices, classes]. A slice that has not run has logits of zero, so it is `UNSURE` and counts for the
attacker. Running it can only help a proof, so no verdict depends on where the count stops.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.logits import as_logits
from robustbench_clo.core.threats import Threat
from robustbench_clo.slicing.certificates import ROUNDING, UNSURE, certified, marked, tally, votes_of
from robustbench_clo.slicing.masked import Masked
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.reach import reach, worst_loss

RuleName = Literal["plurality", "runoff", "knockout"]


class Rule(Protocol):
    def winners(self, logits: Tensor) -> Tensor:
        """The class [n] that wins each vote."""

    def proven(self, logits: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
        """Which labels win under every edit, as [n, threats]."""

    def possible(
        self, logits: Tensor, pending: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]
    ) -> Tensor:
        """Which labels could still be proven once the `pending` slices [n, slices] have run, as [n, threats]."""


class Plurality:
    """The class with the most votes wins."""

    def winners(self, logits: Tensor) -> Tensor:
        return tally(logits.argmax(2), logits.shape[2]).argmax(1)

    def proven(self, logits: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
        return certified(votes_of(logits), labels, partition, threats)

    def possible(
        self, logits: Tensor, pending: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]
    ) -> Tensor:
        return certified(torch.where(pending, labels[:, None], votes_of(logits)), labels, partition, threats)


class RunOff:
    """The two classes with the most votes meet in a final, where each slice takes the one with its higher logit."""

    def winners(self, logits: Tensor) -> Tensor:
        slices, classes = logits.shape[1:]
        counts = tally(logits.argmax(2), classes)
        first = counts.argmax(1)
        second = (counts - (slices + 1) * marked(first, classes)).argmax(1)
        low, high = torch.where(first < second, first, second), torch.where(first < second, second, first)
        of_low, of_high = ((logits * marked(each, classes)[:, None]).sum(2) for each in (low, high))
        return torch.where(2 * (of_high > of_low).float().sum(1) > slices, high, low)

    def proven(self, logits: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
        votes = votes_of(logits)
        reaches_final = _reaches_final(votes, labels, logits.shape[2], partition, threats)
        return reaches_final & _wins_final(logits, labels, -(votes == UNSURE).sum(1), partition, threats)

    def possible(
        self, logits: Tensor, pending: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]
    ) -> Tensor:
        best = _at_best(logits, pending, labels)
        reaches_final = _reaches_final(votes_of(best), labels, logits.shape[2], partition, threats)
        # Pending slices could also vote for the strongest rival, and so keep another out of the final.
        return reaches_final & _wins_final(best, labels, pending.sum(1), partition, threats)


class Knockout:
    """The classes meet in pairs until one is left. In each match, a slice takes the class with its higher logit."""

    def winners(self, logits: Tensor) -> Tensor:
        left = torch.zeros_like(logits[:, :1]).float() + torch.arange(logits.shape[2], device=logits.device)
        while (count := logits.shape[2]) > 1:
            low, high, unmatched = slice(0, count - 1, 2), slice(1, count, 2), slice(count - count % 2, count)
            high_wins = self._ballots(logits[..., high] > logits[..., low]).sum(1, keepdim=True) > 0
            logits, left = (
                torch.cat([torch.where(high_wins, each[..., high], each[..., low]), each[..., unmatched]], 2)
                for each in (logits, left)
            )
        return left[:, 0, 0].long()

    def _ballots(self, prefers: Tensor) -> Tensor:
        """1 for a vote for the class that `prefers` [n, slices, matches] is about, and -1 for a vote against it."""
        return 2 * prefers.float() - 1

    def proven(self, logits: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
        return _beats(logits, labels, partition, threats).all(1)

    def possible(
        self, logits: Tensor, pending: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]
    ) -> Tensor:
        return self.proven(_at_best(logits, pending, labels), labels, partition, threats)


@dataclass(frozen=True)
class MaskedKnockout(Knockout):
    """A knockout among masked slices. A slice abstains from a match unless it takes one side under all its masks."""

    partition: Masked

    def _ballots(self, prefers: Tensor) -> Tensor:
        by_slice = prefers.float().unflatten(1, (-1, len(self.partition.shown)))
        return by_slice.amin(2) + by_slice.amax(2) - 1  # type: ignore[no-any-return]

    def proven(self, logits: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
        leads = self._ballots(_prefers(logits, labels)).sum(1) - _wins_ties(logits.shape[2], labels)
        least = leads.scatter(1, labels[:, None], torch.inf).amin(1, keepdim=True)
        return least >= self.partition.worst_loss(threats)


def _prefers(logits: Tensor, labels: Tensor) -> Tensor:
    """Where a slice puts the label above a class by more than rounding could undo, as [n, slices, classes]."""
    logits = as_logits(logits)  # or all small probabilities would count as ties
    ahead = logits.take_along_dim(labels[:, None, None], 2) - logits
    return ahead > ROUNDING * logits.abs().amax(2, keepdim=True)


def _wins_ties(classes: int, labels: Tensor) -> Tensor:
    """1 for each class that wins a tie with the label, as [n, classes]."""
    return (torch.arange(classes) < labels[:, None]).float()


def _at_best(logits: Tensor, pending: Tensor, labels: Tensor) -> Tensor:
    """The logits if every pending slice were to put the label first."""
    return torch.where(pending[..., None], F.one_hot(labels, logits.shape[2])[:, None].float(), logits)


def _beats(logits: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
    """Where the label wins a match against a class under every edit, or is that class, as [n, classes, threats]."""
    classes, prefers = torch.arange(logits.shape[2]), _prefers(logits, labels).mT.float()
    lead = (2 * prefers - 1).sum(2) - _wins_ties(logits.shape[2], labels)
    return (lead[..., None] >= worst_loss(2 * prefers, partition, threats)) | (classes == labels[:, None])[..., None]


def _reaches_final(
    votes: Tensor, labels: Tensor, classes: int, partition: Partition, threats: Sequence[Threat]
) -> Tensor:
    """Where no edit can lift two rivals above the label."""
    if classes == 2:
        return torch.ones(len(votes), len(threats), dtype=torch.bool)
    own, unsure = (votes == labels[:, None]).float(), (votes == UNSURE).sum(1)
    counts = tally(votes, classes) + _wins_ties(classes, labels)
    leads = own.sum(1, keepdim=True) - counts.scatter(1, labels[:, None], -1.0).topk(2).values
    ahead_of_second = (leads[:, 1] - unsure)[:, None] >= worst_loss(own + 1, partition, threats)
    ahead_of_one = (leads.sum(1) - unsure + 1)[:, None] >= worst_loss(2 * own + 1, partition, threats)
    return ahead_of_second | ahead_of_one


def _wins_final(
    logits: Tensor, labels: Tensor, extra_lead: Tensor, partition: Partition, threats: Sequence[Threat]
) -> Tensor:
    """Where each rival loses the final under every edit, or stays behind the strongest rival and so out of it."""
    classes = torch.arange(logits.shape[2])
    # The fraction settles ties, in favour of the lower class.
    standings = tally(votes_of(logits), len(classes)).double() - classes.double() / len(classes)
    strongest = standings.scatter(1, labels[:, None], -torch.inf).amax(1, keepdim=True)
    stays_out = (strongest - standings + extra_lead[:, None])[..., None] > 2 * reach(partition, threats)
    return (_beats(logits, labels, partition, threats) | stays_out).all(1)


RULES: dict[RuleName, Rule] = {"plurality": Plurality(), "runoff": RunOff(), "knockout": Knockout()}


def rule_for(name: RuleName, partition: Partition) -> Rule:
    """The rule of this name. A masked partition has a rule of its own."""
    return MaskedKnockout(partition) if isinstance(partition, Masked) else RULES[name]
