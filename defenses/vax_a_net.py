"""Vax-a-Net (Gittings et al. 2020): the network is fine-tuned against patches from a conditional generator.

We chose a small deconvolutional generator, which learns in the same steps as the network, and upright patches on half
of each batch.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_clo.core.threats import Patch
from robustbench_clo.core.types import Size
from robustbench_clo.training.adversary import AdversaryView

from .shared.squares import paste, patch_side

NOISE, WIDTH, FIRST_SIDE = 32, 64, 4
MAX_TARGETS = 50


@dataclass(frozen=True)
class VaxANet:
    patch: str | None = None
    """The size of the generated patches, written as a budget such as 5x5 or 2%."""

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module) -> nn.Module:
        return classifier

    def adversary(self, size: Size, classes: int) -> nn.Module:
        return PatchGenerator(Patch(patch_side("vax-a-net", self.patch, size), size, ""), classes)


class PatchGenerator(nn.Module):
    targets: Tensor

    def __init__(self, patch: Patch, classes: int) -> None:
        super().__init__()
        self.patch = patch
        self.register_buffer("targets", torch.randperm(classes)[:MAX_TARGETS])
        self.codes = nn.Embedding(len(self.targets), NOISE)
        layers = [nn.ConvTranspose2d(2 * NOISE, WIDTH, FIRST_SIDE)]
        doublings = math.ceil(math.log2(patch.side / FIRST_SIDE))
        layers += [nn.ConvTranspose2d(WIDTH, WIDTH, 4, 2, 1) for _ in range(doublings)]
        hidden = (each for layer in layers for each in (layer, nn.GroupNorm(8, WIDTH), nn.ReLU()))
        self.layers = nn.Sequential(*hidden, nn.Conv2d(WIDTH, 3, 3, padding=1))

    def forward(self, view: AdversaryView, images: Tensor, labels: Tensor) -> Tensor:
        rows = torch.randperm(len(images))[: len(images) // 2].to(images.device)
        target_indices, side = torch.randint(len(self.targets), (len(rows),)).to(images.device), self.patch.side
        latents = torch.cat([self.codes(target_indices), torch.randn(len(rows), NOISE).to(images.device)], 1)
        contents = self.layers(latents[..., None, None])[..., :side, :side].sigmoid()
        patched = paste(images[rows], self.patch.random_corners(len(rows), torch.default_generator), contents)
        F.cross_entropy(view.forward(patched.clone()), self.targets[target_indices]).backward()
        return images.index_copy(0, rows, patched.detach())
