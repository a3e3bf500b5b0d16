"""What an attacker may change."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar, Literal

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Budgets

Kind = Literal["pixels", "patch"]

MAX_PIXELS, MAX_PERCENT, MAX_BUDGETS = 1024, 25, 32
DEFAULT_BUDGETS: dict[Kind, str] = {"pixels": "1,2,4,8,16", "patch": "1%,2%,5%,10%,25%"}


@dataclass(frozen=True)
class Pixels:
    """Up to `count` positions take any colour."""

    count: int

    kind: ClassVar[Kind] = "pixels"

    def fits(self, positions: Tensor) -> Tensor:
        """Which rows of `Edits.positions` stay within the budget."""
        return (positions >= 0).sum(1) <= self.count

    @property
    def shape(self) -> str:
        return str(self.count)

    def __str__(self) -> str:
        return self.shape


@dataclass(frozen=True)
class Patch:
    """One upright square of `side` pixels, anywhere in an image of `size`, takes any content."""

    side: int
    size: tuple[int, int]
    budget: str

    kind: ClassVar[Kind] = "patch"

    @property
    def count(self) -> int:
        return self.side**2

    @property
    def shape(self) -> str:
        """The same for all budgets that give this side."""
        return f"{self.side}x{self.side}"

    @property
    def places(self) -> Tensor:
        """How many top rows and left columns the square can have."""
        return torch.tensor(self.size) - self.side + 1

    def fits(self, positions: Tensor) -> Tensor:
        """Which rows of `Edits.positions` lie within one square."""
        if not positions.shape[1]:
            return torch.ones(len(positions), dtype=torch.bool)
        filled = torch.where(positions == UNUSED, positions.amax(1, keepdim=True), positions)
        low, high = torch.stack([filled // self.size[1], filled % self.size[1]]).aminmax(dim=2)
        return (high - low < self.side).all(0)

    def random_corners(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.stack([torch.randint(int(places), (count,), generator=generator) for places in self.places], 1)

    def positions(self, corners: Tensor) -> Tensor:
        """The pixels [edits, side²] of the squares with these top left corners [edits, 2], as (y, x)."""
        y, x = (corners[..., None] + torch.arange(self.side)).unbind(1)
        return (y[:, :, None] * self.size[1] + x[:, None]).flatten(1)

    def edits(self, corners: Tensor, contents: Tensor) -> Edits:
        """Contents [edits, 3, side, side] at these corners."""
        return Edits(self.positions(corners), contents.flatten(2).mT)

    def __str__(self) -> str:
        return self.budget


Threat = Pixels | Patch


def parse_budgets(budgets: Budgets) -> list[str]:
    """Read `4`, `"1,2,4"`, `"1-16"`, `"2%,5x5"` or a list of those, and spell each budget in one way."""
    text = ",".join(map(str, budgets)) if isinstance(budgets, Iterable) and not isinstance(budgets, str) else budgets
    found = list(dict.fromkeys(budget for part in str(text).strip(", ").split(",") for budget in _spell(part.strip())))
    if len(set(map(kind_of, found))) > 1:
        raise CloBenchError(f"--budget {text} mixes pixels and patches. Run one threat at a time; write 1%,2% in full.")
    if len(found) > MAX_BUDGETS:
        raise CloBenchError(f"--budget names {len(found)} budgets, and the limit is {MAX_BUDGETS}.")
    return found


def _spell(part: str) -> list[str]:
    span = re.fullmatch(r"(\d{1,9})(?:\s*[-–]\s*(\d{1,9}))?", part)
    if span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= MAX_PIXELS:
        return list(map(str, range(int(span[1]), int(span[2] or span[1]) + 1)))
    share = re.fullmatch(r"(\d{0,9}\.?\d{1,9})\s*%", part)
    if share and 0 < Decimal(share[1]) <= MAX_PERCENT:
        return [f"{Decimal(share[1]).normalize():f}%"]
    square = re.fullmatch(r"(\d{1,9})\s*[xX×]\s*(\d{1,9})", part)
    if square and 0 < int(square[1]) == int(square[2]):
        return [f"{int(square[1])}x{int(square[1])}"]
    raise CloBenchError(
        f"Budget {part!r} cannot be used: give 1 to {MAX_PIXELS:,} pixels, as in 4, 1,2,4 or 1-16, "
        f"or a square patch of up to {MAX_PERCENT}% of the image, as in 5% or 5x5."
    )


def kind_of(budget: str) -> Kind:
    return "pixels" if budget.isdecimal() else "patch"


def threats_of(budgets: Sequence[str], size: tuple[int, int]) -> list[Threat]:
    """Parsed budgets on images of this size, from weakest to strongest."""
    return sorted((threat_of(budget, size) for budget in budgets), key=lambda threat: (threat.count, str(threat)))


def threat_of(budget: str, size: tuple[int, int]) -> Threat:
    if kind_of(budget) == "pixels":
        if int(budget) > size[0] * size[1]:
            raise CloBenchError(f"Budget {budget} is more pixels than images of {size[0]}×{size[1]} have.")
        return Pixels(int(budget))

    def side_for(percent: Decimal | int) -> int:
        return math.isqrt(int(percent * size[0] * size[1]) // 100)

    side = side_for(Decimal(budget[:-1])) if budget.endswith("%") else int(budget.partition("x")[0])
    largest = min(side_for(MAX_PERCENT), *size)
    if not 1 <= side <= largest:
        raise CloBenchError(
            f"Budget {budget} is a patch of {side}×{side}, and images of {size[0]}×{size[1]} "
            f"take patches from 1×1 to {largest}×{largest}, or {MAX_PERCENT}% at most."
        )
    return Patch(side, size, budget)
