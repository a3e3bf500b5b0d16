"""PROSIS-3D: the ranked patches form a volume, and the network's 3D counterpart classifies each slice."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from torch import nn

from robustbench_clo.core.types import Size

from .shared.ranking import Ranking
from .shared.slicing import Resize, input_size, sliced


@dataclass(frozen=True)
class Prosis3D(Ranking):
    depth: Annotated[int, Field(ge=1, le=64)] = 3
    vote: bool = False
    resize: Resize = None

    version: ClassVar[int] = 1
    output: ClassVar[Literal["2d", "3d"]] = "3d"

    def input_size(self, size: Size) -> Size:
        return input_size(self.prosis().partition(size), self.resize)

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        # At depth 1 the slices do not interact, so their order does not matter.
        ranking = self.prosis() if self.depth > 1 else None
        return sliced(classifier, self.prosis().partition(size), self.resize, self.vote, self.depth, ranking)
