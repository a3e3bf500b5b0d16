"""Pastes a picture at a random place, angle and scale, never beyond the threat's square."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from robustbench_clo.arena import Arena
from robustbench_clo.edits import UNUSED, Edits

Rotation = Annotated[float, Field(ge=0, le=180)]
"""The largest angle either way, in degrees."""
Scale = Annotated[float, Field(ge=0.1, le=1)]
"""The smallest side, as a share of the largest that fits."""


@dataclass(frozen=True)
class Placing:
    rotation: float
    scale: float

    def pose(self, pictures: Tensor, generator: torch.Generator) -> Tensor:
        """Turn and shrink RGBA pictures [n, 4, side, side] within their squares. Colours come out times their alpha."""
        draws = torch.rand(2, len(pictures), generator=generator)
        angles = torch.deg2rad(self.rotation * (2 * draws[0] - 1))
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
        zoom_out = (cos.abs() + sin.abs()) / (1 - (1 - self.scale) * draws[1])  # a turned square needs more room
        theta = (zoom_out * torch.stack([cos, -sin, zero, sin, cos, zero])).T.reshape(-1, 2, 3)
        grid = F.affine_grid(theta, list(pictures.shape), align_corners=False)
        weighted = torch.cat([pictures[:, :3] * pictures[:, 3:], pictures[:, 3:]], 1)
        return F.grid_sample(weighted, grid, align_corners=False)

    def try_once(self, arena: Arena, pictures: Tensor) -> None:
        """Paste one of the pictures on each image."""
        # Drawn for every image, so that two models meet the same edits whichever images they get right.
        everyone, generator = torch.arange(len(arena.labels)), arena.generator
        positions = arena.patch.positions(arena.patch.random_corners(len(everyone), generator))
        chosen = torch.randint(len(pictures), everyone.shape, generator=generator)
        posed = self.pose(pictures[chosen], generator).flatten(2).mT
        colors = posed[..., :3] + (1 - posed[..., 3:]) * arena.colors_at(everyone, positions)
        rows = arena.open()
        arena.margins(rows, Edits(positions.masked_fill(posed[..., 3] == 0, UNUSED), colors)[rows])
