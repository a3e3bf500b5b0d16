"""Margins of a classifier's scores, and checks of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Each row's logit for its class, less the best other."""
    column = classes[:, None].to(logits.device)
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


def with_top_class(scores: Tensor, winners: Tensor) -> Tensor:
    """The scores with these classes in the lead. Where they were behind, the lead is slight, and keeps a slope."""
    column = winners[:, None]
    rival = scores.scatter(1, column, -torch.inf).amax(1, keepdim=True)
    least = 0.01 + 1e-6 * rival.detach().abs()
    return scores.scatter(1, column, rival + least + F.softplus(scores.gather(1, column) - rival, beta=4))


def are_probabilities(scores: Any) -> Any:
    """For a tensor or an array."""
    return (scores >= 0).all(-1) & (abs(scores.sum(-1) - 1) < 1e-3)


def as_logits(scores: Tensor) -> Tensor:
    """Probabilities saturate, and would leave a search no slope."""
    return torch.where(are_probabilities(scores)[..., None], scores.clamp(min=1e-30).log(), scores)


def finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise CloBenchError(
            "The model returned NaN or infinite scores, which count as neither right nor wrong. "
            "Check its weights, and that it copes with every RGB image in [0, 1]."
        )
    return logits


Loss = Callable[[Tensor, Tensor], Tensor]
"""From rows and their logits to one value each."""
