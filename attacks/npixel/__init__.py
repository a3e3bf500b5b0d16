"""Our strongest search for 1 to 16 pixels: probes propose, forward passes decide.

A hill climb that moves one pixel at a time. Most new places come from surveys, which estimate dozens of distant
pixels in one pass. The other moves need scores only, and each kind of move gets passes as it earns them, so the
search stays strong where gradients mislead. docs/attacks.md gives the reasons for each part.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from robustbench_clo.arena import Arena
from robustbench_clo.edits import CORNERS

from ..leap import leap
from ..turns import Turns
from ..upsets import upset_the_order
from .climb import Climb
from .moves import follow_survey, join, jump, nudge, recolor, tint

Move = Callable[[Climb], None]

SHARES: dict[Move, float] = {follow_survey: 0.5, nudge: 0.36, jump: 0.04, join: 0.04, recolor: 0.05, tint: 0.02}
"""Of the passes, while all moves do equally well."""
LONGEST_MOVE = 32
CLIMB_BEFORE_EXHAUSTING = 1000


@dataclass(frozen=True)
class NPixel:
    gradients: bool = True
    """False leaves out the surveys, for a search on scores alone."""

    version: ClassVar[int] = 2
    searches: ClassVar[bool] = True
    converges: ClassVar[bool] = True

    def default_queries(self, pixels: int) -> int:
        return 2000

    def run(self, arena: Arena) -> None:
        spare = arena.queries - len(CORNERS) * arena.pixels
        exhaustive = arena.threat.count == 1 and spare >= 0
        upset_the_order(arena, spare if exhaustive else arena.queries)
        if self.gradients:
            leap(arena, (spare if exhaustive else arena.queries) // 2)
        climb, shares = Climb(arena), dict(SHARES)
        if not self.gradients or arena.reach is None:
            del shares[follow_survey]
        if arena.threat.count == 1:
            del shares[join]
        if exhaustive:
            _climb(climb, shares, min(spare - LONGEST_MOVE, CLIMB_BEFORE_EXHAUSTING))
            climb.try_every_corner()
        _climb(climb, shares, arena.queries)


def _climb(climb: Climb, shares: dict[Move, float], until: int) -> None:
    turns = Turns(climb, shares, eagerness=2)
    while len(rows := climb.arena.open()) and climb.arena.passes[rows].max() < until:
        turns.play()
        climb.restart_stuck()
