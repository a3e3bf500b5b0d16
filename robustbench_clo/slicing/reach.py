"""Finds the slices that an edit can reach, and the worst choice of them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.slicing.partitions import Partition


def worst_loss(losses: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
    """The largest sum of non-negative `losses` [..., slices] over the slices under one edit, as [..., threats]."""
    rows = losses.reshape(-1, len(partition)).float()
    most = max((threat.count for threat in threats if not isinstance(threat, Patch)), default=0)
    by_count = _pixels_losses(rows, partition, min(most, len(partition)))
    found = [
        _patch_loss(rows, partition, threat.side)
        if isinstance(threat, Patch)
        else by_count[:, min(threat.count, len(partition))]
        for threat in threats
    ]
    return torch.stack(found, 1).view(*losses.shape[:-1], len(threats))


def reach(partition: Partition, threats: Sequence[Threat]) -> Tensor:
    """The most slices that one edit can change, as [threats]."""
    return worst_loss(torch.ones(len(partition)), partition, threats)


def _patch_loss(losses: Tensor, partition: Partition, side: int) -> Tensor:
    down = F.max_pool1d(_members(partition.rows, partition.size[0]), side, 1).unique(dim=1)
    across = F.max_pool1d(_members(partition.columns, partition.size[1]), side, 1).unique(dim=1)
    return torch.amax(down.T @ losses.view(len(losses), len(down), len(across)) @ across, (1, 2))


def _pixels_losses(losses: Tensor, partition: Partition, most: int) -> Tensor:
    """The worst loss under each number of pixels from 0 to `most`, as [rows, most + 1].

    The slices that hold one pixel are consecutive, so dynamic programming finds it where slices overlap.
    """
    members = _members(partition.columns, partition.size[1])
    behind = torch.arange(len(members)) - (members @ members.T > 0).byte().argmax(1)
    if not behind.any():
        return F.pad(losses.topk(most).values.cumsum(1), (1, 0))
    firsts = torch.arange(len(partition)) - behind.repeat(len(partition.rows))
    totals = F.pad(losses.cumsum(1), (1, 0))
    runs, best = totals[:, 1:] - totals[:, firsts], torch.zeros_like(totals)
    found = [best[:, -1]]
    for _ in range(most):
        best = F.pad((best[:, firsts] + runs).cummax(1).values, (1, 0))
        found.append(best[:, -1])
    return torch.stack(found, 1)


def _members(groups: Tensor, length: int) -> Tensor:
    """Make a matrix [groups, length] with ones at the rows or columns of the image that belong to each group."""
    return torch.zeros(len(groups), length).scatter_(1, groups, 1)
