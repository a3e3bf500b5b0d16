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

from .climb import Climb
from .moves import follow_survey, join, jump, nudge, recolor, tint

Move = Callable[[Climb], None]

SHARES: dict[Move, float] = {follow_survey: 0.5, nudge: 0.36, jump: 0.04, join: 0.04, recolor: 0.05, tint: 0.02}
"""Of the passes, while all moves do equally well."""
MEMORY = 0.985
"""What remains of a move's record after each pass."""
LONGEST_MOVE = 32
CLIMB_BEFORE_EXHAUSTING = 1000


@dataclass(frozen=True)
class NPixel:
    gradients: bool = True
    """False leaves out the surveys, for a search on scores alone."""

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = True

    def default_queries(self, pixels: int) -> int:
        return 2000

    def run(self, arena: Arena) -> None:
        climb, shares = Climb(arena), dict(SHARES)
        if not self.gradients or arena.reach is None:
            del shares[follow_survey]
        if arena.threat.count == 1:
            del shares[join]
            spare = arena.queries - len(CORNERS) * arena.pixels
            if spare >= 0:
                _share_passes(climb, shares, min(spare - LONGEST_MOVE, CLIMB_BEFORE_EXHAUSTING))
                climb.try_every_corner()
        _share_passes(climb, shares, arena.queries)


def _share_passes(climb: Climb, shares: dict[Move, float], until: int) -> None:
    """Play the move that is owed most. Moves are owed passes by their share and their recent gain per pass."""
    arena = climb.arena
    owed, gains, costs = (dict.fromkeys(shares, 0.0) for _ in range(3))
    while len(rows := arena.open()) and arena.passes[rows].max() < until:
        played = max(owed, key=owed.__getitem__)
        passes_before, gain_before = arena.passes.clone(), climb.total_gain
        played(climb)
        spent = arena.passes - passes_before
        length = max(1, int(spent.max()))
        for move in shares:
            gains[move] *= MEMORY**length
            costs[move] *= MEMORY**length
        gains[played] += climb.total_gain - gain_before
        costs[played] += int(spent.sum())
        average = (sum(gains.values()) + 1e-9) / (sum(costs.values()) + 1e-9)
        # Ten passes at the average rate keep a little luck from deciding.
        merits = {move: (gains[move] / average + 10) / (costs[move] + 10) for move in shares}
        claims = {move: shares[move] * min(16, max(0.05, merits[move] ** 2)) for move in shares}
        for move in shares:
            owed[move] += length * claims[move] / sum(claims.values())
        owed[played] -= length
        climb.restart_stuck()
