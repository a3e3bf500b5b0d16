"""Shares a search's passes among its kinds of move, by what each has lately gained."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Protocol

from robustbench_clo.search.arena import Arena

DECAY = 0.985
"""The recorded gains and costs of each move are multiplied by this for every pass."""

type Shares[S] = Mapping[Callable[[S], None], float]


class Search(Protocol):
    arena: Arena
    total_gain: float


class MoveScheduler[S: Search]:
    def __init__(self, search: S, greediness: int, delays: Shares[S] | None = None) -> None:
        """A move's share is scaled by its relative gain per pass, to the power of `greediness`.

        Each step credits every move with its share of the passes. A move in `delays` starts that many passes behind.
        """
        self._search, self._greediness = search, greediness
        self._owed = defaultdict(float, {move: -delay for move, delay in (delays or {}).items()})
        self._gains: dict[Callable[[S], None], float] = defaultdict(float)
        self._costs: dict[Callable[[S], None], float] = defaultdict(float)
        self.total_gains: dict[Callable[[S], None], float] = defaultdict(float)

    def step(self, shares: Shares[S]) -> None:
        """Run the move that is owed the most passes. `shares` apply as given while all moves gain equally."""
        search, owed, gains, costs = self._search, self._owed, self._gains, self._costs
        chosen = max(shares, key=owed.__getitem__)
        passes_before, gain_before = search.arena.passes.clone(), search.total_gain
        chosen(search)
        spent = search.arena.passes - passes_before
        length = max(1, int(spent.max()))
        for move in shares:
            gains[move] *= DECAY**length
            costs[move] *= DECAY**length
        gains[chosen] += search.total_gain - gain_before
        self.total_gains[chosen] += search.total_gain - gain_before
        costs[chosen] += int(spent.sum())
        average = (sum(gains.values()) + 1e-9) / (sum(costs.values()) + 1e-9)
        # Each move counts ten extra passes at the average rate, so that a little luck does not decide.
        merits = {move: (gains[move] / average + 10) / (costs[move] + 10) for move in shares}
        claims = {move: shares[move] * min(16, max(0.05, merits[move] ** self._greediness)) for move in shares}
        for move in shares:
            owed[move] += length * claims[move] / sum(claims.values())
        owed[chosen] -= length
