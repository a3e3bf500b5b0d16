"""Random positions, each value + 128 (mod 256). One blind trial: a floor, not a test of robustness."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from robustbench_clo.core.edits import Edits, to_bytes, to_unit
from robustbench_clo.search.arena import Arena


@dataclass(frozen=True)
class RandomPixels:
    version: ClassVar[int] = 1
    searches: ClassVar[bool] = False

    def default_queries(self, pixels: int) -> int:
        return 1

    def run(self, arena: Arena) -> None:
        # Drawn for every image, so that two models meet the same edits whichever images they get right.
        draws = torch.rand(len(arena.labels), arena.pixels, generator=arena.generator)
        positions = draws.masked_fill(~arena.region.mask.flatten(), -1).topk(arena.threat.count).indices
        clean = arena.images.flatten(2).mT.take_along_dim(positions[..., None], 1)
        edits = Edits(positions, to_unit(to_bytes(clean) ^ 128))
        rows = arena.open()
        arena.margins(rows, edits[rows])
