"""Computes margins from a classifier's scores, and checks and converts those scores."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each row's logit for its class minus the largest other logit. It is negative if another class wins."""
    column = classes[:, None].to(logits.device)
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


def goal_margin(logits: Tensor, rows: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """How far the logits of these rows are from a wrong label, or from their target. Below zero it is reached."""
    return margin(logits, labels[rows]) if targets is None else -margin(logits, targets[rows])


def with_top_class(scores: Tensor, winners: Tensor) -> Tensor:
    """Raise each row's score for its class in `winners` above all the others.

    A class that was behind ends up only slightly ahead, by a margin that still has a gradient.
    """
    column = winners[:, None]
    best_other = scores.scatter(1, column, -torch.inf).amax(1, keepdim=True)
    min_margin = 0.01 + 1e-6 * best_other.detach().abs()
    return scores.scatter(
        1, column, best_other + min_margin + F.softplus(scores.gather(1, column) - best_other, beta=4)
    )


def are_probabilities(scores: Any) -> Any:
    """Tell which rows of a tensor or an array are non-negative and sum to one."""
    return (scores >= 0).all(-1) & (abs(scores.sum(-1) - 1) < 1e-3)


def as_logits(scores: Tensor) -> Tensor:
    """Take the logarithm of rows that are probabilities, which saturate and so give a search nothing to follow."""
    return torch.where(are_probabilities(scores)[..., None], scores.clamp(min=1e-30).log(), scores)


def finite(logits: Tensor) -> Tensor:
    """Return the logits, or raise an error if any is NaN or infinite."""
    if not logits.isfinite().all():
        raise CloBenchError(
            "The model returned NaN or infinite scores, which count as neither right nor wrong. "
            "Check its weights, and that it copes with every RGB image in [0, 1]."
        )
    return logits


Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes the indices of some images and their logits, and returns one loss for each image."""


def loss_of(loss: Loss, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """The loss of these rows as a function of their logits, which may lie on another device."""
    return lambda logits: loss(rows, logits.to(rows.device))
