"""A loss for models that give only labels: how far an edited image must be blended into a guide to be misclassified.

A guide is any image that the model gives another label. Blended images exceed the budget, so they never count as a
success. An edit succeeds when it needs no blending at all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers
from robustbench_clo.core.randomness import uniform
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.best_edits import last_per_row

from .loss import SoftMargin

MAX_GUIDES, GUIDES_SHARE = 32, 0.03
"""Each image tries at most this many guides, with at most this share of its passes, and keeps the nearest."""
SEARCH_SHARE = 0.25
"""An image that has no guide yet keeps looking for this share of its passes. After that, it gets random edits."""
MOSAIC_SHARE = 0.1
"""The share of guides that are random mosaics, although another image would do."""
UNGUIDED = 1.05
"""The blend that marks an image without a guide. Real blends are at most 1."""
FINEST = 1 / 512
"""A smaller blend changes no 8-bit value."""


def loss_for(arena: Arena) -> SoftMargin:
    """The boundary distance if the model gives only labels, and otherwise the soft margin."""
    return BoundaryDistance(arena) if arena.labels_only else SoftMargin(arena)


class BoundaryDistance(SoftMargin):
    """Reports each blend as made-up logits, so that searches written for scores run unchanged.

    The guide's class gets the negated blend, and all other classes get less.
    """

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        count, rows = len(arena.labels), arena.open()
        self._guides, self._classes = arena.images.clone(), arena.labels.clone()
        self._steps = arena.images.new_full((count,), 0.05)
        """How far a trial must lower the blend to count as better. One pass then suffices to reject a trial."""
        blends = torch.full_like(self._steps, UNGUIDED)
        tries = min(MAX_GUIDES, 1 + int(GUIDES_SHARE * arena.queries / 2))
        for attempt in range(max(tries, int(SEARCH_SHARE * arena.queries))):
            if not len(seeking := rows[(blends[rows] == UNGUIDED) | (attempt < tries)]):
                break
            guides, classes = self._draw_guides(seeking)
            found = self._lowest_blends(seeking, arena.images[seeking], guides, blends[seeking])
            nearer = found < blends[seeking]
            kept = seeking[nearer]
            blends[kept], self._guides[kept], self._classes[kept] = found[nearer], guides[nearer], classes[nearer]
        _try_random_edits(arena, blends == UNGUIDED)
        self.clean_logits = self._as_logits(row_numbers(blends), blends)
        self.best_logits = self.clean_logits.clone()
        rows = arena.open()
        if len(rows := rows[(arena.best.positions[rows] != UNUSED).any(1)]):
            self.best_logits[rows] = self.logits(rows, arena.best[rows], blends.new_full((len(rows),), torch.inf))

    def against_all(self, rows: Tensor, logits: Tensor) -> Tensor:
        return -logits.gather(1, self._classes[rows, None])[:, 0]

    def logits(self, rows: Tensor, edits: Edits, to_beat: Tensor) -> Tensor:
        images = edits.canonical().paint(self._arena.images, rows)
        blends = self._lowest_blends(rows, images, self._guides[rows], to_beat)
        # The step adapts so that about one trial in ten is accepted.
        steps, last = self._steps[rows] * torch.where(blends < to_beat, 1.3, 0.97), last_per_row(rows)
        self._steps[rows[last]] = steps[last].clamp(FINEST, 0.05)
        return self._as_logits(rows, blends)

    def choose_rivals(self, rows: Tensor) -> None:
        """Do nothing, since the guide's class is the only rival."""

    def _as_logits(self, rows: Tensor, blends: Tensor) -> Tensor:
        logits = blends.new_full((len(rows), self._arena.clean_logits.shape[1]), -2.0)
        return logits.scatter(1, self._classes[rows, None], -blends[:, None])

    def _draw_guides(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A guide for each row, and its class: another image whose label would be a success, or else a mosaic."""
        arena, predicted = self._arena, self._arena.clean_logits.argmax(1)
        suitable = self._is_success(rows[:, None], predicted.expand(len(rows), -1))
        merit, others = (suitable + uniform(arena.generator, *suitable.shape)).max(1)
        is_mosaic = (merit < 1) | (uniform(arena.generator, len(rows)) < MOSAIC_SHARE)
        guides = torch.where(is_mosaic.view(-1, 1, 1, 1), self._mosaics(len(rows)), arena.images[others])
        return guides, predicted[others]

    def _mosaics(self, count: int) -> Tensor:
        """Grids of random colours with cells of any size, since fine noise nearly always gets the same label."""
        generator, size = self._arena.generator, self._arena.images.shape[2:]
        cells = [round(side ** float(uniform(generator))) for side in size]
        return F.interpolate(uniform(generator, count, 3, *cells), size)

    def _is_success(self, rows: Tensor, labels: Tensor) -> Tensor:
        targets = self._arena.targets
        return labels != self._arena.labels[rows] if targets is None else labels == targets[rows]

    def _lowest_blends(self, rows: Tensor, images: Tensor, guides: Tensor, to_beat: Tensor) -> Tensor:
        """The lowest blend that fools the model, found by doubling steps down from `to_beat` and then by bisection.

        Where no blend below `to_beat` fools it, the result is only known to be above `to_beat`.
        """
        steps, unknown = self._steps[rows], to_beat.isinf()
        start = torch.where(unknown, 1, to_beat)
        succeeds_at, fails_at, jumps = start.clone(), torch.full_like(start, -1), torch.where(unknown, 0.5, steps)
        active = row_numbers(rows)
        while len(active):
            lower = (succeeds_at - jumps)[active]
            blends = torch.where(fails_at[active] < 0, lower * (lower >= FINEST), (succeeds_at + fails_at)[active] / 2)
            blended = images[active].lerp(guides[active], blends.view(-1, 1, 1, 1))
            succeeded = self._is_success(rows[active], self._arena.forward(rows[active], blended).argmax(1))
            succeeds_at[active[succeeded]], fails_at[active[~succeeded]] = blends[succeeded], blends[~succeeded]
            jumps *= 2
            active = active[((succeeds_at - fails_at > 1.5 * steps) & (succeeds_at > 0))[active]]
        return torch.where(succeeds_at < start, succeeds_at, start + steps)


def _try_random_edits(arena: Arena, images: Tensor) -> None:
    """Spend all passes of the images under this mask on random edits in corner colours of the RGB cube."""
    generator, count = arena.generator, arena.threat.count
    while len(rows := (images & (arena.remaining() > 0)).nonzero()[:, 0]):
        positions = arena.region.draw((len(rows), count), generator)
        if arena.threat.kind == "patch":
            positions = arena.patch.positions(arena.patch.random_corners(len(rows), generator))
        arena.logits(rows, Edits(positions, uniform(generator, len(rows), count, 3).round()))
