"""A loss for models that give only labels: how far an edited image must be blended into a misclassified one.

The blends exceed the budget, so they never count. An edit wins when it needs no blending at all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.search.arena import Arena

from .loss import SoftMargin

GUIDES, GUIDES_SHARE = 32, 0.03
"""So many images are tried as guides, with at most this share of the passes."""
SEARCH_SHARE = 0.25
"""An image goes on looking for its first guide for this share of the passes. Without one, its edits are guesses."""
MOSAIC_SHARE = 0.1
UNGUIDED = 1.05
FINEST = 1 / 512
"""A smaller blend changes no 8-bit value."""


def loss_for(arena: Arena) -> SoftMargin:
    return BoundaryDistance(arena) if arena.labels_only else SoftMargin(arena)


class BoundaryDistance(SoftMargin):
    """Its logits are made up: the guide's class has the negated blend, and the others less."""

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        count, rows = len(arena.labels), arena.open()
        self._guides, self._classes = arena.images.clone(), arena.labels.clone()
        self._steps = torch.full((count,), 0.05)
        """The least fall of the blend that a trial must show. Each trial then needs one pass unless it is better."""
        blends, draws = torch.full((count,), UNGUIDED), min(GUIDES, 1 + int(GUIDES_SHARE * arena.queries / 2))
        for draw in range(max(draws, int(SEARCH_SHARE * arena.queries))):
            if not len(seeking := rows[(blends[rows] == UNGUIDED) | (draw < draws)]):
                break
            guides, classes = self._draw_guides(seeking)
            found = self._lowest_blends(seeking, arena.images[seeking], guides, blends[seeking])
            nearer = found < blends[seeking]
            kept = seeking[nearer]
            blends[kept], self._guides[kept], self._classes[kept] = found[nearer], guides[nearer], classes[nearer]
        _guess(arena, blends == UNGUIDED)
        self.clean_logits = self._as_logits(torch.arange(count), blends)
        self.best_logits = self.clean_logits.clone()
        rows = arena.open()
        if len(rows := rows[(arena.best.positions[rows] != UNUSED).any(1)]):
            self.best_logits[rows] = self.logits(rows, arena.best[rows], torch.full((len(rows),), torch.inf))

    def against_all(self, rows: Tensor, logits: Tensor) -> Tensor:
        return -logits.gather(1, self._classes[rows, None])[:, 0]

    def logits(self, rows: Tensor, edits: Edits, to_beat: Tensor) -> Tensor:
        images = edits.canonical().paint(self._arena.images, rows)
        blends = self._lowest_blends(rows, images, self._guides[rows], to_beat)
        # About one trial in ten should pass.
        self._steps[rows] = (self._steps[rows] * torch.where(blends < to_beat, 1.3, 0.97)).clamp(FINEST, 0.05)
        return self._as_logits(rows, blends)

    def choose_rivals(self, rows: Tensor) -> None:
        """The guide decides the rival."""

    def _as_logits(self, rows: Tensor, blends: Tensor) -> Tensor:
        logits = torch.full((len(rows), self._arena.clean_logits.shape[1]), -2.0)
        return logits.scatter(1, self._classes[rows, None], -blends[:, None])

    def _draw_guides(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Other images with a label that would win, or else mosaics."""
        arena, predicted = self._arena, self._arena.clean_logits.argmax(1)
        wins = self._wins(rows[:, None], predicted.expand(len(rows), -1))
        merit, others = (wins + torch.rand(wins.shape, generator=arena.generator)).max(1)
        is_mosaic = (merit < 1) | (torch.rand(len(rows), generator=arena.generator) < MOSAIC_SHARE)
        return torch.where(is_mosaic.view(-1, 1, 1, 1), self._mosaics(len(rows)), arena.images[others]), predicted[
            others
        ]

    def _mosaics(self, count: int) -> Tensor:
        """Random colours in cells of any size. Fine noise alone gets nearly always the same label."""
        generator, size = self._arena.generator, self._arena.images.shape[2:]
        cells = [round(side ** float(torch.rand((), generator=generator))) for side in size]
        return F.interpolate(torch.rand(count, 3, *cells, generator=generator), size)

    def _wins(self, rows: Tensor, labels: Tensor) -> Tensor:
        return labels != self._arena.labels[rows] if self._arena.target is None else labels == self._arena.target

    def _lowest_blends(self, rows: Tensor, images: Tensor, guides: Tensor, to_beat: Tensor) -> Tensor:
        """By growing steps down from `to_beat`, and then bisection. A blend that does not beat it is only a guess."""
        steps, unknown = self._steps[rows], to_beat.isinf()
        start = torch.where(unknown, 1, to_beat)
        wins_at, fails_at, jumps = start.clone(), torch.full_like(start, -1), torch.where(unknown, 0.5, steps)
        going = torch.arange(len(rows))
        while len(going):
            lower = (wins_at - jumps)[going]
            blends = torch.where(fails_at[going] < 0, lower * (lower >= FINEST), (wins_at + fails_at)[going] / 2)
            blended = images[going].lerp(guides[going], blends.view(-1, 1, 1, 1))
            won = self._wins(rows[going], self._arena.forward(rows[going], blended).argmax(1))
            wins_at[going[won]], fails_at[going[~won]] = blends[won], blends[~won]
            jumps *= 2
            going = going[((wins_at - fails_at > 1.5 * steps) & (wins_at > 0))[going]]
        return torch.where(wins_at < start, wins_at, start + steps)


def _guess(arena: Arena, images: Tensor) -> None:
    """The images under this mask spend all their passes on random edits in corner colours."""
    generator, count = arena.generator, arena.threat.count
    while len(rows := (images & (arena.remaining() > 0)).nonzero()[:, 0]):
        positions = torch.randint(arena.pixels, (len(rows), count), generator=generator)
        if arena.threat.kind == "patch":
            positions = arena.patch.positions(arena.patch.random_corners(len(rows), generator))
        arena.logits(rows, Edits(positions, torch.rand(len(rows), count, 3, generator=generator).round()))
