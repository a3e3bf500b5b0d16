"""The one-pixel attack (Su et al. 2019): differential evolution over positions and colours. Scores only.

Fitness is the margin, not the true class's probability, which saturates on confident models.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from robustbench_clo.core.edits import Edits
from robustbench_clo.search.arena import Arena

STEP = 0.5
TRIALS_AT_ONCE = 50  # a broken image stops within its generation
PIXELS_AT_ONCE = 7_000_000
"""The most pixels that the populations in memory may hold together."""


@dataclass(frozen=True)
class DifferentialEvolution:
    population: Annotated[int, Field(ge=3, le=2000)] = 400

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = True
    gradients: ClassVar[bool] = False

    def default_queries(self, pixels: int) -> int:
        return 100 * self.population

    def run(self, arena: Arena) -> None:
        at_once = max(1, PIXELS_AT_ONCE // (self.population * arena.threat.count))
        for images in torch.arange(len(arena.labels)).split(at_once):
            self._evolve(arena, images)

    def _evolve(self, arena: Arena, images: Tensor) -> None:
        # Genes are (y, x, r, g, b), each in [0, 1]. Colours start as the paper's N(128, 127).
        shape = len(images), self.population, arena.threat.count
        places = torch.rand(*shape, 2, generator=arena.generator)
        colors = 0.5 + 0.5 * torch.randn(*shape, 3, generator=arena.generator)
        genes = torch.cat([places, colors], -1).clamp(0, 1)
        margins = torch.full(shape[:2], torch.inf)
        first = True
        while len(rows := arena.remaining()[images].nonzero()[:, 0]):
            children = genes[rows] if first else self._breed(genes[rows], arena.generator)
            tried = torch.cat([_score(arena, images[rows], part) for part in children.split(TRIALS_AT_ONCE, 1)], 1)
            fitter = tried < margins[rows]
            genes[rows] = torch.where(fitter[..., None, None], children, genes[rows])
            margins[rows] = torch.minimum(tried, margins[rows])
            first = False

    def _breed(self, genes: Tensor, generator: torch.Generator) -> Tensor:
        """Each child is a + STEP·(b − c) for three distinct members: neighbours in a shuffled population."""
        shuffled = genes[:, torch.randperm(self.population, generator=generator)]
        return (shuffled + STEP * (shuffled.roll(1, 1) - shuffled.roll(2, 1))).clamp(0, 1)


def _score(arena: Arena, rows: Tensor, genes: Tensor) -> Tensor:
    size = torch.tensor(arena.images.shape[2:])
    y, x = (genes[..., :2] * size).long().minimum(size - 1).unbind(-1)
    edits = Edits((y * size[1] + x).flatten(0, 1), genes[..., 2:].flatten(0, 1))
    return arena.margins(rows.repeat_interleave(genes.shape[1]), edits).view(len(rows), -1)
