"""A random search that is told what gets through a defense. It shares no code with the attacks that it checks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_clo import Arena, Edits

CLIMB = 2000
"""Passes of one climb. The climbs of an image run side by side."""


@dataclass(frozen=True)
class PlainSearch:
    """Moves and recolours equal blocks of pixels. Under a patch budget, the patch is the only block."""

    block: tuple[int, int] = (1, 1)
    shift: float = 1.0
    """How far a colour may lie from the image's own."""
    margin: float = 0.0
    """How far it must stay from black and white."""
    grey: bool = False
    """Whether all channels change alike."""
    smooth: bool = False
    """Whether all pixels of a block mostly change alike."""

    version = 1
    searches = True
    threats = ("pixels", "patch")

    def default_queries(self, pixels: int) -> int:
        return 10 * CLIMB

    def run(self, arena: Arena) -> None:
        block = (arena.patch.side,) * 2 if arena.threat.kind == "patch" else self.block
        offsets = torch.cartesian_prod(*map(torch.arange, block))
        places = torch.tensor(arena.images.shape[2:]) - torch.tensor(block) + 1
        images = torch.arange(len(arena.labels)).repeat(max(1, arena.queries // CLIMB))
        shape = len(images), arena.threat.count // len(offsets)

        def draw(*size: int) -> Tensor:
            return torch.rand(size, generator=arena.generator)

        def signs(*size: int) -> Tensor:
            values = 2 * draw(*size, 1 if self.smooth else len(offsets), 1 if self.grey else 3).round() - 1
            return values.expand(*size, len(offsets), 3)

        corners, changes = (draw(*shape, 2) * places).long(), signs(*shape).clone()
        margins = torch.full(shape[:1], torch.inf)
        while len(climbs := (arena.remaining()[images] > 0).nonzero()[:, 0]):
            count, kind = len(climbs), draw(len(climbs), 1)
            trial, change = corners[climbs], changes[climbs]
            chosen = torch.arange(count), (draw(count) * shape[1]).long()
            near = (trial[chosen] + (draw(count, 2) * 5).long() - 2).clamp(min=0).minimum(places - 1)
            anywhere = (draw(count, 2) * places).long()
            trial[chosen] = torch.where(kind < 0.3, anywhere, torch.where(kind < 0.5, near, trial[chosen]))
            some = draw(count, len(offsets), 1) < draw(count, 1, 1) ** 2 + 1 / len(offsets)
            stepped = (change[chosen] + some * signs(count) * 2 * draw(count, 1, 1) ** 2).clamp(-1, 1)
            kind = kind[..., None]
            change[chosen] = torch.where(kind < 0.2, signs(count), torch.where(kind < 0.5, change[chosen], stepped))

            y, x = (trial[:, :, None] + offsets).flatten(1, 2).unbind(2)
            positions = y * arena.images.shape[3] + x
            colors = arena.colors_at(images[climbs], positions) + self.shift * change.flatten(1, 2)
            tried = arena.margins(images[climbs], Edits(positions, colors.clamp(self.margin, 1 - self.margin)))
            better = tried <= margins[climbs]
            kept = climbs[better]
            corners[kept], changes[kept], margins[kept] = trial[better], change[better], tried[better]
