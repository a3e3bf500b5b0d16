"""Certifies a majority vote: the label must still win if every slice that an edit can touch votes against it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.slicing.partitions import Partition

UNSURE = -1
"""This marks a vote that rounding could change, which counts for the attacker."""
ROUNDING = 1e-4
"""The rounding tolerance, as a share of the largest logit. Running in another batch may move a logit by half of it."""


def votes_of(logits: Tensor) -> Tensor:
    """Return the class that each slice votes for, or `UNSURE` where its top two logits are too close."""
    best, second = logits.topk(2).values.unbind(-1)
    return torch.where(best - second > ROUNDING * logits.abs().amax(-1), logits.argmax(-1), UNSURE)


def is_batch_independent(run: Callable[[Tensor], Tensor], groups: Sequence[Tensor]) -> bool:
    """Tell whether the network treats each input independently of the others in its batch.

    Each group runs as one batch, then all inputs run shuffled together, and their logits must agree.
    """
    inputs, expected = torch.cat(list(groups)), torch.cat([run(group) for group in groups])
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    errors = (run(inputs[order]) - expected[order]).abs().amax(1)
    return not (errors > ROUNDING / 2 * expected[order].abs().amax(1)).any()


def certified(votes: Tensor, labels: Tensor, partition: Partition, threat: Threat) -> Tensor:
    """Tell which labels [n] still win the votes [n, slices] under every edit. Ties go to the lowest class.

    The test is exact: where it says no, some edit touches slices whose votes could change the label.
    """
    return torch.stack([_keeps_label(*image, partition, threat) for image in zip(votes, labels, strict=True)])


def _keeps_label(votes: Tensor, label: Tensor, partition: Partition, threat: Threat) -> Tensor:
    # Of the classes without a vote, the lowest is the strongest rival.
    rivals: Tensor = torch.cat([votes, torch.tensor([0, 1])]).unique()
    rivals = rivals[(rivals != label) & (rivals != UNSURE), None]
    support = torch.where(votes == UNSURE, -1.0, (votes == label).float() - (votes == rivals).float())
    losses = support + 1  # how much margin over each rival is lost if the attacker takes a slice's vote
    if isinstance(threat, Patch):
        loss = _patch_loss(losses, partition, threat.side)
    else:
        loss = _pixels_loss(losses, partition, threat.count)
    return (support.sum(1) - loss >= (rivals[:, 0] < label).float()).all()


def _patch_loss(losses: Tensor, partition: Partition, side: int) -> Tensor:
    """For each rival class, find the largest sum of `losses` [rivals, slices] over the slices under one square."""
    down = F.max_pool1d(_members(partition.rows, partition.size[0]), side, 1)
    across = F.max_pool1d(_members(partition.columns, partition.size[1]), side, 1)
    return (down.T @ losses.view(len(losses), len(down), len(across)) @ across).amax((1, 2))


def _pixels_loss(losses: Tensor, partition: Partition, count: int) -> Tensor:
    """For each rival class, find the largest sum of `losses` over the slices under any `count` pixels.

    The slices that hold one pixel are consecutive, so dynamic programming finds it.
    """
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
    """Make a matrix [groups, length] with ones at the rows or columns of the image that belong to each group."""
    return torch.zeros(len(groups), length).scatter_(1, groups, 1)
