"""What our searches minimise."""

import torch
from torch import Tensor

from robustbench_clo.arena import Arena

SOFTNESS = 0.05
"""The temperature, as a share of the clean logits' spread, so that a model's scale does not matter."""


class SoftMargin:
    """The margin over a soft maximum of the rivals, so that progress toward any near class counts."""

    def __init__(self, arena: Arena, softness: float = SOFTNESS) -> None:
        self._arena = arena
        spread = arena.clean_logits.amax(1) - arena.clean_logits.median(1).values
        self._temperature = (softness * spread).clamp(min=1e-6)

    def __call__(self, rows: Tensor, logits: Tensor) -> Tensor:
        target = self._arena.target
        own = self._arena.labels[rows, None] if target is None else torch.full((len(rows), 1), target)
        temperature = self._temperature[rows]
        rivals = temperature * (logits.scatter(1, own, -torch.inf) / temperature[:, None]).logsumexp(1)
        lead = logits.gather(1, own)[:, 0] - rivals
        return lead if target is None else -lead
