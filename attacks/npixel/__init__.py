"""Our strongest search for pixels: a hill climb on groups of pixels, guided by gradients where they help.

Each trial moves one group. Most new places come from surveys, which rate dozens of distant groups in one pass. The
other moves need only scores, and each kind of move gets passes by its recent gain, so the search stays strong where
gradients mislead. docs/attacks.md gives the reasons for each part.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

from robustbench_clo.core.edits import CORNERS, Edits, corner_colors
from robustbench_clo.search.arena import Arena

from ..shared.boundary import loss_for
from ..shared.first_order import first_order_step
from ..shared.move_scheduler import MoveScheduler
from ..shared.order_changes import change_the_order
from ..shared.promise import Promise
from . import moves
from .climb import Climb
from .screening import screening_for

SCREENING_SHARE, SCREENING_LEAD = 4, 8
"""Where a screening is possible, it has this share against 1 for all other moves, which also start so far behind."""
MOST_FREE_SLOTS = 64
"""With more, the other moves fill the budget faster than a screening does."""
FEWEST_SCREENED_PASSES = 10
"""The first screening already shows how far an image can be moved."""
CLIMB_BEFORE_EXHAUSTING = 1000
"""If the passes suffice to try every single-pixel edit in corner colours, at most this many go to a climb first."""


@dataclass(frozen=True)
class NPixel:
    gradients: bool = True
    """False leaves out the surveys, for a search on scores alone."""
    give_up: bool = True
    """False spends all passes also on the images that are far from breaking."""

    version: ClassVar[int] = 4
    searches: ClassVar[bool] = True
    on_device: ClassVar[bool] = True
    converges: ClassVar[bool] = True

    def default_queries(self, pixels: int) -> int:
        return 2000

    def run(self, arena: Arena) -> None:
        spare = arena.queries - len(CORNERS) * len(arena.region.positions)
        if arena.threat.count == 1 and spare >= 0:
            with arena.stage(arena.counter.stage_name, min(spare, CLIMB_BEFORE_EXHAUSTING)):
                self._climb(arena)
            _try_every_corner(arena)
        self._climb(arena)

    def _climb(self, arena: Arena) -> None:
        if not len(arena.open()):
            return
        change_the_order(arena, arena.queries)
        if self.gradients:
            first_order_step(arena, arena.queries // 2)
        climb = Climb(arena, loss_for(arena))
        uses_gradients = self.gradients and arena.has_gradients
        surveys = _can_survey(arena, uses_gradients)
        screening, delays = screening_for(arena, surveys), moves.DELAYS if surveys else {}
        if screening:
            delays = {move: delays.get(move, 0) + SCREENING_LEAD for move in _shares(climb, uses_gradients, None)}
        scheduler = MoveScheduler(climb, greediness=2, delays=delays)
        promise = Promise(arena, FEWEST_SCREENED_PASSES) if screening else Promise(arena)
        while len(arena.open()):
            scheduler.step(_shares(climb, uses_gradients, screening))
            # A model that misleads the surveys or filters out lone pixels may give way late.
            is_ordinary = surveys and climb.trust_in_surveys == 1 and climb.proposals.usual_size < 1.5
            if self.give_up and is_ordinary and 2 * climb.free_slots <= climb.slots:
                promise.give_up()
            climb.restart_stuck()


def _can_survey(arena: Arena, uses_gradients: bool) -> bool:
    return uses_gradients and arena.reach is not None


def _shares(climb: Climb, uses_gradients: bool, screening: moves.Move | None) -> dict[moves.Move, float]:
    """Each move's share of the passes while all gain equally. It depends on the groups that have worked so far."""
    grouped, mild = min(1, climb.proposals.usual_size - 1), 1 - climb.proposals.corner_share
    surveys = _can_survey(climb.arena, uses_gradients)
    trust = surveys * climb.trust_in_surveys
    shares: dict[moves.Move, float] = {moves.follow_survey: 0.02 + 0.48 * trust} if surveys else {}
    shares |= {moves.jump: 0.4 - 0.37 * trust, moves.nudge: 0.36 - 0.28 * grouped}
    shares |= {moves.recolor: 0.05, moves.tint: 0.015 + 0.1 * mild}
    if climb.slots > 1:
        shares |= {moves.shift: 0.15 * grouped, moves.join: 0.03 + 0.04 * grouped, moves.borrow: 0.03 * grouped}
        shares |= {moves.recolor_group: 0.04 * grouped, moves.tint_group: 0.06 * grouped * mild}
    if screening and climb.free_slots <= MOST_FREE_SLOTS:
        shares[screening] = SCREENING_SHARE * (trust if surveys else 1) * (1 - grouped)
    shares = {move: share for move, share in shares.items() if share > 0.004}
    return shares | ({moves.descend: 0.005 + 0.1 * mild + 0.03 * grouped} if uses_gradients else {})


def _try_every_corner(arena: Arena) -> None:
    positions, count = arena.region.positions, len(CORNERS)
    for codes in torch.randperm(len(positions) * count, generator=arena.generator, device=arena.device).split(64):
        rows = arena.open()
        each = codes.repeat(len(rows))[:, None]
        arena.margins(rows.repeat_interleave(len(codes)), Edits(positions[each // count], corner_colors(each % count)))
