"""Digital watermark removal (Hayes 2018): inpaints dense clusters of salient pixels.

We had no access to the paper's settings, so these are ours. A mask marks the pixels whose saliency is above `threshold`
times their image's mean. It is morphologically closed, opened and then dilated.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.types import Size

from .shared.saliency import Inpainting


@dataclass(frozen=True)
class Watermarking:
    threshold: Annotated[float, Field(gt=0, le=1000)] = 5
    radius: Annotated[int, Field(ge=1, le=64)] | None = None
    """The radius of the square that dilates and erodes the mask. The default is a 64th of the image's side."""

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        return WatermarkRemoval(classifier, self.threshold, self.radius or max(1, min(size) // 64))


class WatermarkRemoval(Inpainting):
    def __init__(self, network: nn.Module, threshold: float, radius: int) -> None:
        super().__init__(network)
        self.threshold, self.radius = threshold, radius

    def suspects(self, images: Tensor, saliency: Tensor, labels: Tensor) -> Tensor:
        salient = saliency > self.threshold * saliency.mean((2, 3), keepdim=True)
        closed = ~self._dilated(~self._dilated(salient))
        return self._dilated(self._dilated(~self._dilated(~closed)))

    def _dilated(self, mask: Tensor) -> Tensor:
        side, radius = 2 * self.radius + 1, self.radius
        return F.max_pool2d(F.max_pool2d(mask.float(), (side, 1), 1, (radius, 0)), (1, side), 1, (0, radius)) > 0

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}, radius={self.radius}"
