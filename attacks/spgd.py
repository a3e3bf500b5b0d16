"""Sparse-PGD (Zhong et al. 2024): gradient steps on magnitudes, and on scores whose top N are the mask.

The loss is the margin, not the cross-entropy, whose gradient vanishes on confident models.
"""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field

from robustbench_clo.core.edits import Edits
from robustbench_clo.core.randomness import uniform
from robustbench_clo.search.arena import Arena

from .shared.loss import SoftMargin


@dataclass(frozen=True)
class SparsePGD:
    step: Annotated[float, Field(gt=0, le=1)] = 0.25
    patience: Annotated[int, Field(ge=1)] = 3
    projected: bool = False
    """True updates only the magnitudes under the mask, and False updates all of them."""

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = True
    on_device: ClassVar[bool] = True
    gradients: ClassVar[bool] = True

    def default_queries(self, pixels: int) -> int:
        return 20_000  # the paper's 10,000 iterations, at a forward and a backward pass each

    def run(self, arena: Arena) -> None:
        clean, loss, generator = arena.images.flatten(2), SoftMargin(arena), arena.generator
        colors = (clean + 2 * uniform(generator, *clean.shape) - 1).clamp(0, 1)
        scores = torch.randn(len(clean), arena.pixels, generator=generator, device=arena.device)
        unchanged = torch.zeros_like(arena.labels)

        def mask(rows: torch.Tensor) -> torch.Tensor:
            return (
                scores[rows]
                .masked_fill(~arena.region.mask.flatten(), -torch.inf)
                .topk(arena.threat.count)
                .indices.sort()
                .values
            )

        while len(rows := arena.open(passes=2)):
            chosen = mask(rows)
            gradient = arena.gradients(rows, Edits(chosen, colors.mT[rows[:, None], chosen]), loss)[1].flatten(2)
            weights = scores[rows].sigmoid()
            downhill = -(gradient * (colors[rows] - clean[rows])).sum(1) * weights * (1 - weights)
            scores[rows] += self.step * math.sqrt(arena.pixels) * F.normalize(downhill, eps=1e-30)
            if self.projected:
                gradient *= torch.zeros_like(weights).scatter(1, chosen, 1)[:, None]
            colors[rows] = (colors[rows] - self.step * gradient.sign()).clamp(0, 1)

            unchanged[rows] = (unchanged[rows] + 1) * (mask(rows) == chosen).all(1)
            stuck = rows[unchanged[rows] >= self.patience]
            scores[stuck] = torch.randn(len(stuck), arena.pixels, generator=generator, device=arena.device)
            unchanged[stuck] = 0
