"""Gives up the images that would not break within the allowed passes, since they would otherwise take most of them."""

from functools import cached_property

import torch

from robustbench_clo.core.edits import row_numbers
from robustbench_clo.search.arena import Arena

GROWTH = 0.7
"""An image's gain in margin is assumed to grow with this power of its passes. Real gains level off sooner."""
FEWEST_PASSES, SMALLEST_SHARE = 50, 1 / 8
"""An image is judged only after this many passes, and this share of those allowed."""


class Promise:
    def __init__(self, arena: Arena, fewest_passes: int = FEWEST_PASSES) -> None:
        rows = row_numbers(arena.labels)
        self._arena, self._earliest = arena, max(fewest_passes, SMALLEST_SHARE * arena.queries)
        self._clean = arena.margins_of(rows, arena.clean_logits)
        self._margins = arena.best_margin.repeat(2, 1)
        """Each image's margins when its passes last doubled, and the time before."""
        self._next_doubling = torch.ones_like(rows)

    @cached_property
    def _applies(self) -> bool:
        arena = self._arena
        # Where gains come in jumps, as under a vote or on labels alone, the past says little of the future.
        is_smooth = arena.has_gradients and (arena.reach or 0) >= 1 and not arena.noise.any()
        # Under a target, the best margin stands still from the first wrong label to the success.
        return is_smooth and arena.targets is None

    def give_up(self) -> None:
        """Close the images whose gain so far is too small."""
        if not self._applies:
            return
        arena, margins = self._arena, self._arena.best_margin
        crossed = arena.passes >= self._next_doubling
        self._margins[:, crossed] = torch.stack([margins, self._margins[0]])[:, crossed]
        self._next_doubling[crossed] = 2 * arena.passes[crossed]
        needed = self._clean * (arena.passes / arena.queries) ** GROWTH
        hopeless = (arena.passes >= self._earliest) & (self._clean - margins < needed) & (arena.remaining() > 0)
        arena.counter.stop(hopeless, self._margins[1])
