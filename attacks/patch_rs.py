"""Sparse-RS for patches (Croce et al. 2022): random search over content and place. Scores only."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from robustbench_clo.core.edits import corner_colors
from robustbench_clo.core.randomness import integers
from robustbench_clo.search.arena import Arena

# The published schedule for 10,000 steps: after each break, the recoloured share of the patch is halved.
BREAKS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
MOVE_EVERY = 4
FIRST_SHIFT = 0.75
"""The largest shift of the patch at the start, as a share of the image's side. It falls linearly to zero."""
FIRST_SQUARES = 1000


@dataclass(frozen=True)
class PatchRS:
    p_init: Annotated[float, Field(gt=0, le=1)] = 0.4

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = True
    on_device: ClassVar[bool] = True
    threats: ClassVar[tuple[str, ...]] = ("patch",)
    gradients: ClassVar[bool] = False

    def default_queries(self, pixels: int) -> int:
        return 10_000

    def square(self, step: int, queries: int, side: int) -> int:
        """The side of the square that this step recolours."""
        share = self.p_init / 2 ** bisect_left(BREAKS, step * 10_000 // queries)
        return max(1, int(side * math.sqrt(share)))

    def run(self, arena: Arena) -> None:
        patch, generator, queries = arena.patch, arena.generator, arena.queries
        corners = patch.random_corners(len(arena.labels), generator)
        colors = _random_squares(len(corners), patch.side, generator)  # indices into CORNERS
        margins = torch.full((len(corners),), torch.inf, device=arena.device)
        # Once squares are single pixels, half the remaining steps recolour one and the rest flip one channel.
        fine = bisect_left(range(queries), True, key=lambda step: self.square(step, queries, patch.side) == 1)
        step = 0
        while len(rows := arena.open()):
            place, content = corners[rows], colors[rows]
            shift = int(FIRST_SHIFT * (1 - step / queries) * min(patch.size))
            if step and shift and step % MOVE_EVERY == 0:
                place = patch.within(place + integers(generator, *place.shape, low=-shift, high=shift + 1))
            elif step:
                _recolor(content, self.square(step, queries, patch.side), 2 * step >= fine + queries, generator)
            tried = arena.margins(rows, patch.edits(place, corner_colors(content).permute(0, 3, 1, 2)))
            better = tried < margins[rows]
            kept = rows[better]
            corners[kept], colors[kept], margins[kept] = place[better], content[better], tried[better]
            step += 1


def _recolor(colors: Tensor, square: int, one_channel: bool, generator: torch.Generator) -> None:
    y, x = integers(generator, 2, high=colors.shape[1] - square + 1).tolist()
    area, shape = colors[:, y : y + square, x : x + square], (len(colors), 1, 1)
    if one_channel:
        area ^= 2 ** integers(generator, *shape, high=3)
    elif square == 1:
        area ^= integers(generator, *shape, low=1, high=8)  # never the colour that it has
    else:
        area[:] = integers(generator, *shape, high=8)


def _random_squares(count: int, side: int, generator: torch.Generator) -> Tensor:
    """Black patches overlaid with small squares of corner colours."""
    colors = torch.zeros(count, side, side, dtype=torch.long, device=generator.device)
    sizes = integers(generator, FIRST_SQUARES, low=1, high=max(2, math.ceil(math.sqrt(side))))
    for square in sizes.tolist():
        _recolor(colors, square, False, generator)
    return colors
