"""What an attacker may change."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from robustbench_clo.errors import CloBenchError

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 16
DEFAULT_BUDGETS = (1, 2, 4, 8, 16)

Budgets = str | int | Iterable[int | str]


@dataclass(frozen=True, order=True)
class Pixels:
    """Up to `count` positions take any colour."""

    count: int

    def fits(self, positions: Tensor) -> Tensor:
        """Which rows of `Edits.positions` stay within the budget."""
        return (positions >= 0).sum(1) <= self.count

    def __str__(self) -> str:
        return str(self.count)


def parse_budgets(budgets: Budgets) -> list[Pixels]:
    """Read `4`, `"1,2,4"`, `"1-16"` or a list of those, and sort the threats from weakest to strongest."""
    text = ",".join(map(str, budgets)) if isinstance(budgets, Iterable) and not isinstance(budgets, str) else budgets
    counts: set[int] = set()
    for part in str(text).strip(", ").split(","):
        span = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-–]\s*(\d{1,9})\s*)?", part)
        if not span or not 1 <= int(span[1]) <= int(span[2] or span[1]) <= MAX_PIXELS:
            raise CloBenchError(
                f"Budget {part.strip()!r} is out of range: give 1 to {MAX_PIXELS} pixels, as in 4, 1,2,4 or 1-16."
            )
        counts.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return [Pixels(count) for count in sorted(counts)]
