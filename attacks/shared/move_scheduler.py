"""Shares a search's passes among its kinds of move, by what each has lately gained."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Protocol

from robustbench_clo.search.arena import Arena

MEMORY = 0.985
"""What remains of a move's record after each pass."""

type Shares[S] = Mapping[Callable[[S], None], float]


class Search(Protocol):
    arena: Arena
    total_gain: float


class MoveScheduler[S: Search]:
    def __init__(self, search: S, greediness: int, delays: Shares[S] | None = None) -> None:
        """Shares are scaled by merit to the power of `greediness`. A move must first be owed its delay, in passes."""
        self._search, self._greediness = search, greediness
        self._owed = defaultdict(float, {move: -delay for move, delay in (delays or {}).items()})
        self._gains: dict[Callable[[S], None], float] = defaultdict(float)
        self._costs: dict[Callable[[S], None], float] = defaultdict(float)

    def step(self, shares: Shares[S]) -> None:
        """Play the move that is owed most. `shares` of the passes hold while all moves do equally well."""
        search, owed, gains, costs = self._search, self._owed, self._gains, self._costs
        played = max(shares, key=owed.__getitem__)
        passes_before, gain_before = search.arena.passes.clone(), search.total_gain
        played(search)
        spent = search.arena.passes - passes_before
        length = max(1, int(spent.max()))
        for move in shares:
            gains[move] *= MEMORY**length
            costs[move] *= MEMORY**length
        gains[played] += search.total_gain - gain_before
        costs[played] += int(spent.sum())
        average = (sum(gains.values()) + 1e-9) / (sum(costs.values()) + 1e-9)
        # Ten passes at the average rate keep a little luck from deciding.
        merits = {move: (gains[move] / average + 10) / (costs[move] + 10) for move in shares}
        claims = {move: shares[move] * min(16, max(0.05, merits[move] ** self._greediness)) for move in shares}
        for move in shares:
            owed[move] += length * claims[move] / sum(claims.values())
        owed[played] -= length
