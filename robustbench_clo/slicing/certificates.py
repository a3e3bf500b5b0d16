"""The proof behind a vote: the label stands if it still wins when every slice in the attacker's reach turns on it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.slicing.partitions import Partition

UNSURE = -1
"""A ballot that rounding could change. It counts for the attacker."""
ROUNDING = 1e-4
"""Of the largest logit. Another batch may move a logit by up to half of this."""


def votes_of(logits: Tensor) -> Tensor:
    best, second = logits.topk(2).values.unbind(-1)
    return torch.where(best - second > ROUNDING * logits.abs().amax(-1), logits.argmax(-1), UNSURE)


def acts_alone(run: Callable[[Tensor], Tensor], groups: Sequence[Tensor]) -> bool:
    """Whether each view of an image gets the same logits within its group as in another place among strangers."""
    views, at_home = torch.cat(list(groups)), torch.cat([run(group) for group in groups])
    order = torch.randperm(len(views), generator=torch.Generator().manual_seed(0))
    errors = (run(views[order]) - at_home[order]).abs().amax(1)
    return not (errors > ROUNDING / 2 * at_home[order].abs().amax(1)).any()


def certified(votes: Tensor, labels: Tensor, partition: Partition, threat: Threat) -> Tensor:
    """Which labels [n] win the vote of ballots [n, slices] under every edit. Ties go to the lowest class.

    It is exact: where it says no, some edit reaches slices whose votes could change the label.
    """
    return torch.stack([_keeps_label(*image, partition, threat) for image in zip(votes, labels, strict=True)])


def _keeps_label(votes: Tensor, label: Tensor, partition: Partition, threat: Threat) -> Tensor:
    # Of the classes without a vote, the lowest is the strongest rival.
    rivals: Tensor = torch.cat([votes, torch.tensor([0, 1])]).unique()
    rivals = rivals[(rivals != label) & (rivals != UNSURE), None]
    support = torch.where(votes == UNSURE, -1.0, (votes == label).float() - (votes == rivals).float())
    losses = support + 1
    if isinstance(threat, Patch):
        loss = _patch_loss(losses, partition, threat.side)
    else:
        loss = _pixels_loss(losses, partition, threat.count)
    return (support.sum(1) - loss >= (rivals[:, 0] < label).float()).all()


def _patch_loss(losses: Tensor, partition: Partition, side: int) -> Tensor:
    """For each rival, the largest sum of swings [rivals, slices] over the slices under one square."""
    down, across = (
        F.max_pool1d(_members(groups, length), side, 1)
        for groups, length in zip((partition.rows, partition.columns), partition.size, strict=True)
    )
    return (down.T @ losses.view(len(losses), len(down), len(across)) @ across).amax((1, 2))


def _pixels_loss(losses: Tensor, partition: Partition, count: int) -> Tensor:
    """The same for the slices under any `count` pixels, by dynamic programming: a pixel's slices are consecutive."""
    members = _members(partition.columns, partition.size[1])
    behind = torch.arange(len(members)) - (members @ members.T > 0).byte().argmax(1)
    firsts = torch.arange(len(partition)) - behind.repeat(len(partition.rows))
    totals = F.pad(losses.cumsum(1), (1, 0))
    runs = totals[:, 1:] - totals[:, firsts]
    best = torch.zeros_like(totals)
    for _ in range(count):
        best = F.pad((best[:, firsts] + runs).cummax(1).values, (1, 0))
    return best[:, -1]


def _members(groups: Tensor, length: int) -> Tensor:
    """[groups, length] with ones on each group's lines."""
    return torch.zeros(len(groups), length).scatter_(1, groups, 1)
