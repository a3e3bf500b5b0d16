"""A median filter on each channel: the plain control among the defenses against pixels."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError

from .shared.neighbours import windows


@dataclass(frozen=True)
class Median:
    side: Annotated[int, Field(ge=3, le=7)] = 3

    version: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.side % 2 == 0:
            raise CloBenchError(f"A median's window needs a middle, and side={self.side} has none. Give 3, 5 or 7.")

    def wrap(self, classifier: nn.Module) -> nn.Module:
        return nn.Sequential(MedianFilter(self.side), classifier)


class MedianFilter(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        return windows(images, self.side).median(4).values
