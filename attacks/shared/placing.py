"""Pastes a picture at a random place, angle and scale, never beyond the threat's square."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.regions import Region
from robustbench_clo.core.threats import Patch
from robustbench_clo.search.arena import Arena

Rotation = Annotated[float, Field(ge=0, le=180)]
"""The largest angle either way, in degrees."""
Scale = Annotated[float, Field(ge=0.1, le=1)]
"""The smallest side, as a share of the largest that fits."""


@dataclass(frozen=True)
class Placing:
    rotation: float
    scale: float

    @classmethod
    def for_training(cls, side: int, rotation: float | None = None, scale: float | None = None) -> Placing:
        """The placing of a universal patch. By default a small one is not turned or shrunk, which would blur it."""
        usual = cls(15, 0.9) if side >= 16 else cls(0, 1)
        return cls(usual.rotation if rotation is None else rotation, usual.scale if scale is None else scale)

    @property
    def smallest(self) -> float:
        """The smallest side that a picture gets, as a share of the square's."""
        return self.scale / float(_bounding_side(torch.tensor(min(45.0, self.rotation)).deg2rad()))

    def pose(self, pictures: Tensor, generator: torch.Generator) -> Tensor:
        """Turn and shrink RGBA pictures [n, 4, side, side] within their squares. The result has premultiplied alpha."""
        draws = torch.rand(2, len(pictures), generator=generator)
        angles = torch.deg2rad(self.rotation * (2 * draws[0] - 1))
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
        zoom_out = _bounding_side(angles) / (1 - (1 - self.scale) * draws[1])
        theta = (zoom_out * torch.stack([cos, -sin, zero, sin, cos, zero])).T.reshape(-1, 2, 3)
        grid = F.affine_grid(theta, list(pictures.shape), align_corners=False)
        weighted = torch.cat([pictures[:, :3] * pictures[:, 3:], pictures[:, 3:]], 1)
        return F.grid_sample(weighted, grid, align_corners=False)

    def try_once(self, arena: Arena, pictures: Tensor) -> None:
        """Try one edit on each image: a random one of the pictures, at a random place."""
        # Drawn for every image, so that two models meet the same edits whichever images they get right.
        chosen = torch.randint(len(pictures), arena.labels.shape, generator=arena.generator)
        rows = arena.open()
        arena.margins(rows, self.edits(arena.images, pictures[chosen], arena.generator, arena.threat.region)[rows])

    def edits(
        self, images: Tensor, pictures: Tensor, generator: torch.Generator, region: Region | None = None
    ) -> Edits:
        """The edits that paste each picture at a random place on its image. Their colours are differentiable."""
        patch = Patch(pictures.shape[2], (images.shape[2], images.shape[3]), "", region)
        positions = patch.positions(patch.random_corners(len(images), generator))
        colors, alpha = self.pose(pictures, generator).flatten(2).mT.split(3, 2)
        beneath = images.flatten(2).mT.take_along_dim(positions[..., None], 1)
        return Edits(positions.masked_fill(alpha[..., 0] == 0, UNUSED), colors + (1 - alpha) * beneath)


def _bounding_side(angles: Tensor) -> Tensor:
    """The side of the upright square around a turned unit square."""
    return angles.cos().abs() + angles.sin().abs()
