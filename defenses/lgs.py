"""Local gradient smoothing (Naseer et al. 2019): darkens the edges in windows that are unusually busy.

Edges are central differences of the grey image. Attacks get true gradients, with the choice of windows held fixed.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torchvision.transforms.functional import rgb_to_grayscale

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size

MIN_PHOTO_SIDE = 100
"""Smaller images get other defaults, since each of their windows is as busy as a patch is in a photo."""


@dataclass(frozen=True)
class LocalGradientSmoothing:
    window: Annotated[int, Field(ge=1)] | None = None
    overlap: Annotated[int, Field(ge=0)] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    strength: Annotated[float, Field(gt=0, le=100)] = 2.3

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        photo = min(size) >= MIN_PHOTO_SIDE
        window = self.window or (15 if photo else min(5, *size))
        overlap = (window // 3 if photo else window - 1) if self.overlap is None else self.overlap
        threshold = (0.1 if photo else 0.45) if self.threshold is None else self.threshold
        if not overlap < window <= min(size):
            raise CloBenchError(f"lgs needs overlap < window ≤ {min(size)}, not overlap={overlap} and window={window}.")
        return nn.Sequential(Smoothing(window, window - overlap, threshold, self.strength), classifier)


class Smoothing(nn.Module):
    def __init__(self, window: int, stride: int, threshold: float, strength: float) -> None:
        super().__init__()
        self.window, self.stride, self.threshold, self.strength = window, stride, threshold, strength

    def forward(self, images: Tensor) -> Tensor:
        slopes = torch.stack(torch.gradient(rgb_to_grayscale(images), dim=(2, 3)), -1)
        edges: Tensor = torch.linalg.vector_norm(slopes, dim=-1)
        low, high = edges.amin((2, 3), keepdim=True), edges.amax((2, 3), keepdim=True)
        edges = (edges - low) / (high - low).clamp(min=1e-6)
        with torch.no_grad():
            # The last windows are cut short by the image's edge, so that every pixel lies in one.
            busy = F.avg_pool2d(edges, self.window, self.stride, ceil_mode=True) > self.threshold
            kept = F.conv_transpose2d(busy.float(), edges.new_ones(1, 1, self.window, self.window), stride=self.stride)
        in_busy_window = kept[..., : images.shape[2], : images.shape[3]] > 0.5
        return images * (1 - (self.strength * edges).clamp(0, 1) * in_busy_window)
