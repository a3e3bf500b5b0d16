"""Pixel repair, after Liu et al. 2020: pixels unlike their neighbours are rebuilt from them.

We had no access to the paper's rules, so these are ours. A pixel is suspect if a channel lies more than `threshold`
from the median of its 3×3 window. It is confirmed if at most one neighbour is within half of that in every channel,
which spares lines and corners. It then takes the mean of its unconfirmed neighbours.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from .shared.neighbours import windows


@dataclass(frozen=True)
class PixelRepair:
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.3

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module) -> nn.Module:
        return nn.Sequential(Repair(self.threshold), classifier)


class Repair(nn.Module):
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, images: Tensor) -> Tensor:
        around = windows(images, 3)
        with torch.no_grad():
            suspect = (images - around.median(4).values).abs().amax(1, keepdim=True) > self.threshold
            alike = (around - images[..., None]).abs().amax(1, keepdim=True) <= self.threshold / 2
            inside = windows(torch.ones_like(images[:1, :1]), 3, "constant")
            confirmed = suspect & ((alike * inside).sum(4) <= 2)  # itself, and one neighbour
            sound = windows((~confirmed).to(images.dtype), 3, "constant")
        mean = (around * sound).sum(4) / sound.sum(4).clamp(min=1)
        return torch.where(confirmed & sound.any(4), mean, images)
