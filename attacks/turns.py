"""Shares a search's passes among its kinds of move, by what each has lately gained."""

from collections.abc import Callable, Mapping
from typing import Protocol

from robustbench_clo.arena import Arena

MEMORY = 0.985
"""What remains of a move's record after each pass."""


class Search(Protocol):
    arena: Arena
    total_gain: float


class Turns[S: Search]:
    def __init__(self, search: S, shares: Mapping[Callable[[S], None], float], eagerness: int) -> None:
        """`shares` hold while all moves do equally well. They are scaled by merit to the power of `eagerness`."""
        self._search, self._shares, self._eagerness = search, shares, eagerness
        self._owed, self._gains, self._costs = (dict.fromkeys(shares, 0.0) for _ in range(3))

    def play(self) -> None:
        """Play the move that is owed most. Moves are owed passes by their share and their recent gain per pass."""
        search, shares, owed, gains, costs = self._search, self._shares, self._owed, self._gains, self._costs
        played = max(owed, key=owed.__getitem__)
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
        claims = {move: shares[move] * min(16, max(0.05, merits[move] ** self._eagerness)) for move in shares}
        for move in shares:
            owed[move] += length * claims[move] / sum(claims.values())
        owed[played] -= length
