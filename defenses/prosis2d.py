"""PROSIS-2D: the network sees the image with its patches laid out again in the order of a measure."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size
from robustbench_clo.slicing.prosis import Prosis

from .shared.ranking import Ranking


@dataclass(frozen=True)
class Prosis2D(Ranking):
    originals: bool = False
    """Whether to train on the unchanged images too."""

    version: ClassVar[int] = 1
    output: ClassVar[Literal["2d", "3d"]] = "2d"

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        if len(self.prosis().partition(size)) < 2:
            raise CloBenchError(f"An image of {size[0]}×{size[1]} holds one such patch, so none could move.")
        return LaidOut(self.prosis(), classifier, self.originals)


class LaidOut(nn.Module):
    def __init__(self, ranking: Prosis, network: nn.Module, originals: bool) -> None:
        super().__init__()
        self.ranking, self.network, self.originals = ranking, network, originals

    def forward(self, images: Tensor) -> Any:
        return self.network(self.ranking(images))

    def parts(self, images: Tensor) -> Tensor:
        views = [self.ranking(images), images][: 1 + (self.training and self.originals)]
        logits: Tensor = self.network(torch.cat(views))  # in one batch, so that batch norm learns their mixture
        return logits.view(len(views), len(images), -1).transpose(0, 1)

    def join(self, parts: Tensor) -> Tensor:
        return parts[:, 0]
