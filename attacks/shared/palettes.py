"""Ways to colour a group of pixels. A defense may remove one kind of colour, and let another pass."""

from enum import IntEnum

import torch
from torch import Tensor


class Palette(IntEnum):
    CORNER = 0
    """One corner of the RGB cube for the whole group, far from the image's own colours."""
    CORNERS = 1
    """Such a corner for each pixel."""
    NEAR_CORNER = 2
    FREE = 3
    STRONG = 4
    """The image's own colours, shifted alike by about 0.55. The next two shift by 0.33 and 0.17."""
    MEDIUM = 5
    MILD = 6
    MIXED = 7
    """Each pixel is shifted in its own direction, by 0.1 to 0.5."""


SHIFTS = torch.tensor([[1, 1], [1, 1], [1, 1], [1, 1], [0.42, 0.7], [0.25, 0.42], [0.1, 0.25], [0.1, 0.5]])


def draw_colors(clean: Tensor, palettes: Tensor, grey_share: float, generator: torch.Generator) -> Tensor:
    """Colours for groups whose clean ones are [..., pixels, 3], each by its palette [...]."""
    kind = palettes[..., None, None]
    apart = (kind == Palette.CORNERS) | (kind == Palette.MIXED)
    shared = torch.rand(*clean.shape[:-2], 1, 5, generator=generator)
    draws = torch.where(apart, torch.rand(clean.shape, generator=generator), shared[..., :3])
    under = torch.where(apart, clean, clean[..., :1, :])
    # A lone pixel gains most by going the longer way. In a group, contrast within it counts too.
    doubt = torch.where(apart | (kind >= Palette.MEDIUM), 1.2, 0.1)
    grey = under.mean(-1, keepdim=True) < 0.5 + doubt * (draws[..., :1] - 0.5)
    corners = torch.where(
        shared[..., 3:4] < grey_share, grey, under < 0.5 + doubt.clamp(min=0.8) * (draws - 0.5)
    ).float()
    shift = torch.lerp(SHIFTS[kind, 0], SHIFTS[kind, 1], shared[..., 4:])
    colors = (clean + shift * (2 * corners - 1)).clamp(0, 1)
    colors = torch.where(
        kind == Palette.NEAR_CORNER, corners + (0.5 - corners) * (0.1 + 0.35 * shared[..., 4:]), colors
    )
    return torch.where(kind == Palette.FREE, draws, colors)
