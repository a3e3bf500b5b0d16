"""Certifies a majority vote: the label must still win if every slice that an edit can touch votes against it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from robustbench_clo.core.threats import Threat
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.reach import worst_loss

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


def marked(votes: Tensor, classes: int) -> Tensor:
    """Add an axis of classes with a 1 at each vote. Unlike a scatter, it exports as plain operators."""
    return (votes[..., None] == torch.arange(classes, device=votes.device)).float()


def tally(votes: Tensor, classes: int) -> Tensor:
    """Count the votes [n, slices] for each class, leaving out those that are `UNSURE`."""
    return marked(votes, classes).sum(1)


def certified(votes: Tensor, labels: Tensor, partition: Partition, threats: Sequence[Threat]) -> Tensor:
    """Tell which labels still win the votes [n, slices] under every edit, as [n, threats]. Ties go to the lowest class.

    The test is exact: where it says no, some edit touches slices whose votes could change the label.
    """
    counts = tally(votes, max(int(votes.max()), int(labels.max()), 1) + 1).scatter(1, labels[:, None], -1.0)
    # Of the classes without a vote, the lowest is the strongest rival.
    ranked = counts.argsort(dim=1, descending=True, stable=True)[:, :-1]
    rivals = ranked[:, : int((counts > 0).sum(1).max()) + 1, None]
    votes, labels = votes[:, None], labels[:, None, None]
    support = torch.where(votes == UNSURE, -1.0, (votes == labels).float() - (votes == rivals).float())
    losses = support + 1  # how much margin over each rival is lost if the attacker takes a slice's vote
    return (support.sum(2, keepdim=True) - worst_loss(losses, partition, threats) >= (rivals < labels).float()).all(1)
