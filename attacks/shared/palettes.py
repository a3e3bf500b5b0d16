"""Ways to colour a group of pixels. A defense may remove one kind of colour, and let another pass."""

from enum import IntEnum

import torch
from torch import Tensor

from robustbench_clo.core.randomness import uniform


class Palette(IntEnum):
    CORNER = 0
    """The whole group takes one corner of the RGB cube, far from the image's own colours."""
    CORNERS = 1
    """Each pixel takes such a corner of its own."""
    NEAR_CORNER = 2
    """The group takes a colour a little inside a corner."""
    FREE = 3
    """The group takes any colour."""
    STRONG = 4
    """The image's own colours are all shifted by about 0.55. `MEDIUM` shifts by 0.33 and `MILD` by 0.17."""
    MEDIUM = 5
    MILD = 6
    MIXED = 7
    """Each pixel is shifted in its own direction, by 0.1 to 0.5."""


SHIFTS = torch.tensor([[1, 1], [1, 1], [1, 1], [1, 1], [0.42, 0.7], [0.25, 0.42], [0.1, 0.25], [0.1, 0.5]])
"""The smallest and the largest shift of each palette."""


def draw_colors(clean: Tensor, palettes: Tensor, grey_share: float, generator: torch.Generator) -> Tensor:
    """Draw colours for groups with the clean colours [..., pixels, 3], each group from its own palette [...].

    In `grey_share` of the groups, all three channels move in the same direction.
    """
    kind = palettes[..., None, None]
    per_pixel = (kind == Palette.CORNERS) | (kind == Palette.MIXED)
    shared = uniform(generator, *clean.shape[:-2], 1, 5)
    draws = torch.where(per_pixel, uniform(generator, *clean.shape), shared[..., :3])
    under = torch.where(per_pixel, clean, clean[..., :1, :])
    # A lone pixel gains most from the colour farthest from its own. A group also gains from contrast within it.
    randomness = torch.where(per_pixel | (kind >= Palette.MEDIUM), 1.2, 0.1)
    grey = under.mean(-1, keepdim=True) < 0.5 + randomness * (draws[..., :1] - 0.5)
    colored = under < 0.5 + randomness.clamp(min=0.8) * (draws - 0.5)
    corners = torch.where(shared[..., 3:4] < grey_share, grey, colored).float()
    smallest, largest = SHIFTS.to(kind.device)[kind].unbind(-1)
    shift = smallest.lerp(largest, shared[..., 4:])
    colors = (clean + shift * (2 * corners - 1)).clamp(0, 1)
    near_corners = corners + (0.5 - corners) * (0.1 + 0.35 * shared[..., 4:])
    colors = torch.where(kind == Palette.NEAR_CORNER, near_corners, colors)
    return torch.where(kind == Palette.FREE, draws, colors)
