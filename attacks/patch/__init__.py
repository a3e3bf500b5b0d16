"""Our strongest patch for each image: content and place are both searched, by gradients and by scores.

It runs many hill climbs, each from a promising start: another image's best patch, or a place that a survey rates
highly. docs/attacks.md gives the reasons for each part.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from robustbench_clo.search.arena import Arena

from ..shared.first_order import first_order_step
from ..shared.move_scheduler import MoveScheduler
from ..shared.order_changes import change_the_order
from ..shared.promise import Promise
from .climbs import Climbs
from .moves import descend, descend_rows, nudge, recolor, reframe, screen, tint
from .starts import borrow, restart

Move = Callable[[Climbs], None]

SCREENING_SHARE = 4
"""Where windows apply to a search on scores, they have this share against 1 for all other moves."""
STARTING_AT_ONCE, STARTING_PASSES = 32, 10
"""Only this many images are within their first passes at a time, so that later ones can borrow their patches."""


@dataclass(frozen=True)
class PatchSearch:
    gradients: bool = True
    """False searches on scores alone."""
    give_up: bool = True
    """False spends all passes also on the images that are far from breaking."""

    version: ClassVar[int] = 4
    searches: ClassVar[bool] = True
    on_device: ClassVar[bool] = True
    converges: ClassVar[bool] = True
    threats: ClassVar[tuple[str, ...]] = ("patch",)

    def default_queries(self, pixels: int) -> int:
        return 1000

    def run(self, arena: Arena) -> None:
        change_the_order(arena, arena.queries)
        if self.gradients:
            first_order_step(arena, arena.queries // 2)
        side, uses_gradients = arena.patch.side, self.gradients and arena.has_gradients
        # A lattice of patches would mostly miss a small region.
        surveys = uses_gradients and arena.reach is not None and arena.region.share > 0.5
        shares = _shares(arena, uses_gradients)
        climbs, waiting, promise = Climbs(arena), arena.open(), Promise(arena)
        scheduler = MoveScheduler(climbs, greediness=1, delays={tint: 2, reframe: 2})
        most = max(STARTING_AT_ONCE, arena.batch_size // 4)
        while len(arena.open()):
            room = most - int((arena.passes[climbs.rows()] < STARTING_PASSES).sum())
            if len(waiting) and 2 * room >= most:
                _admit(climbs, waiting[:room], uses_gradients)
                waiting = waiting[room:]
            if len(climbs.rows()):
                scheduler.step(shares)
            if self.give_up and 2 * scheduler.total_gains[descend] > climbs.total_gain:  # or gradients mislead
                promise.give_up()
            restart(climbs, surveys, shortest=2 * side + 1 if uses_gradients else 2 * side**2)


def _shares(arena: Arena, uses_gradients: bool) -> dict[Move, float]:
    """Each move's share of the passes while all gain equally. The smaller the patch, the more its place matters."""
    side = arena.patch.side
    if uses_gradients:
        return {descend: 0.8, nudge: 0.6 / side, recolor: 0.1 / side, tint: 0.05 / side, reframe: 0.05 / side}
    shares: dict[Move, float] = {nudge: 0.25, recolor: 0.6, tint: 0.1, reframe: 0.05}
    return shares | {screen: SCREENING_SHARE} if arena.window_passes(side, 1) else shares


def _admit(climbs: Climbs, rows: Tensor, uses_gradients: bool) -> None:
    """Start these images' first climbs, from the patch that they inherited or else from a borrowed one."""
    climbs.admitted[rows] = True
    if len(bare := rows[climbs.best_loss[rows].isinf()]):
        climbs.begin(bare, borrow(climbs, bare))
    if uses_gradients:
        descend_rows(climbs, rows)
    else:
        climbs.attempt(rows, climbs.current[rows])
