"""Jujutsu (Chen et al. 2023), with SentiNet's test: a region whose label follows it to other images is inpainted.

The most salient square is pasted onto the least salient one of each held-out image, called a host. Unlike the paper, we
use guided backpropagation in place of SmoothGrad, fixed hosts of different classes in place of random ones, and
interpolation in place of an inpainting GAN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size

from .shared.saliency import Inpainting
from .shared.squares import cut, highest, paste, patch_side

REGION = 0.2
"""The share of the image that the region covers by default."""
CANDIDATES = 64
REQUIRED_TRANSFERS = 2


@dataclass(frozen=True)
class Jujutsu:
    region: str | None = None
    """The square that is moved, written as a budget such as 20%. It should be much larger than a patch."""
    images: Annotated[int, Field(ge=4, le=16)] = 4
    """The number of hosts. The label must follow to two, so with the paper's two, one poor host disables the test."""

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        return Transplant(classifier, size, patch_side("jujutsu", self.region, size, REGION), self.images)

    def fit_to(self, classifier: nn.Module, images: Tensor, labels: Tensor, report: Callable[[float], None]) -> None:
        next(layer for layer in classifier.modules() if isinstance(layer, Transplant)).hold_out(images, labels)


class Transplant(Inpainting):
    hosts: Tensor
    sites: Tensor
    host_labels: Tensor

    def __init__(self, network: nn.Module, size: Size, side: int, count: int) -> None:
        super().__init__(network)
        self.side = side
        self.register_buffer("hosts", torch.zeros(count, 3, *size, dtype=torch.uint8))
        self.register_buffer("sites", torch.zeros(count, 2, dtype=torch.long))
        self.register_buffer("host_labels", torch.zeros(count, dtype=torch.long))

    def hold_out(self, images: Tensor, labels: Tensor) -> None:
        """Choose random hosts from as many classes as possible, preferring images that the network gets right."""
        rows = torch.randperm(len(images))[:CANDIDATES]
        if len(rows) < len(self.hosts):
            raise CloBenchError(f"jujutsu holds out {len(self.hosts)} images, and there are only {len(rows)}.")
        candidates = to_unit(images[rows]).to(self.hosts.device).contiguous()
        with torch.no_grad():
            predicted = torch.cat([self.scores(batch).argmax(1).cpu() for batch in candidates.split(8)])
        order = (predicted != labels[rows]).byte().argsort(stable=True)
        repeats = (predicted[order, None] == predicted[order]).tril().sum(1)
        chosen = order[repeats.argsort(stable=True)][: len(self.hosts)]
        self.hosts.copy_(images[rows[chosen]])
        self.host_labels.copy_(predicted[chosen])
        self.sites.copy_(highest(-self.saliency(candidates[chosen])[1], self.side))

    def suspects(self, images: Tensor, saliency: Tensor, labels: Tensor) -> Tensor:
        corners = highest(saliency, self.side)
        regions, followed = cut(images, corners, self.side), torch.zeros_like(labels)
        informative = labels[:, None] != self.host_labels  # a host that has the label anyway proves nothing
        for number, (host, site) in enumerate(zip(to_unit(self.hosts), self.sites, strict=True)):
            can_reach = followed + informative[:, number:].sum(1) >= REQUIRED_TRANSFERS
            undecided = informative[:, number] & (followed < REQUIRED_TRANSFERS) & can_reach
            if len(rows := undecided.nonzero()[:, 0]):
                moved = paste(host.expand(len(rows), -1, -1, -1), site.expand(len(rows), -1), regions[rows])
                followed[rows] += self.scores(moved.contiguous(memory_format=_layout(images))).argmax(1) == labels[rows]
        holes = (followed >= REQUIRED_TRANSFERS).view(-1, 1, 1, 1).expand_as(regions[:, :1])
        return paste(torch.zeros_like(saliency, dtype=torch.bool), corners, holes)

    def extra_repr(self) -> str:
        return f"side={self.side}"


def _layout(images: Tensor) -> torch.memory_format:
    return torch.contiguous_format if images.is_contiguous() else torch.channels_last
