"""Threat models, which say what an attacker may change, and the parsing of budgets into them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.randomness import integers, weighted
from robustbench_clo.core.regions import Region
from robustbench_clo.core.types import Budgets

Kind = Literal["pixels", "patch"]

MAX_PIXELS, MAX_PERCENT, MAX_BUDGETS = 1024, 25, 32
DEFAULT_BUDGETS: dict[Kind, str] = {"pixels": "1,2,4,8,16", "patch": "1%,2%,5%,10%,25%"}


@dataclass(frozen=True)
class Pixels:
    """The L0 threat: the attacker may set up to `count` pixels to any colour."""

    count: int
    region: Region | None = None

    kind: ClassVar[Kind] = "pixels"

    def fits(self, positions: Tensor) -> Tensor:
        """Tell which rows of `Edits.positions` stay within the budget."""
        return ((positions >= 0).sum(1) <= self.count) & _inside(self.region, positions)

    @property
    def shape(self) -> str:
        return str(self.count)

    def __str__(self) -> str:
        return self.shape


@dataclass(frozen=True)
class Patch:
    """The patch threat: the attacker may fill one upright square, anywhere in the image, with any content.

    Args:
        side: The square's side in pixels.
        size: The image's height and width.
        budget: The budget as the user gave it, such as `5%` or `7x7`.
        region: If there is one, only the square's pixels inside it may change.

    Example:
        >>> Patch(side=7, size=(32, 32), budget="5%").count
        49
    """

    side: int
    size: tuple[int, int]
    budget: str
    region: Region | None = None

    kind: ClassVar[Kind] = "patch"

    @property
    def count(self) -> int:
        """The number of pixels in the square."""
        return self.side**2

    @property
    def shape(self) -> str:
        """A name such as `7x7`, which is the same for all budgets that give this side."""
        return f"{self.side}x{self.side}"

    @property
    def places(self) -> Tensor:
        """The number of vertical and of horizontal positions that the square can take."""
        return torch.tensor(self.size) - self.side + 1

    def within(self, corners: Tensor) -> Tensor:
        """Clamp top left corners [edits, 2], so that the squares lie inside the image."""
        return corners.clamp(min=0).minimum(self.places.to(corners.device) - 1)

    def fits(self, positions: Tensor) -> Tensor:
        """Tell which rows of `Edits.positions` lie within one square."""
        if not positions.shape[1]:
            return positions.new_ones(len(positions), dtype=torch.bool)
        filled = torch.where(positions == UNUSED, positions.amax(1, keepdim=True), positions)
        low, high = torch.stack([filled // self.size[1], filled % self.size[1]]).aminmax(dim=2)
        return (high - low < self.side).all(0) & _inside(self.region, positions)

    def random_corners(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw uniformly random places for the square, all of which lie inside the image.

        With a region, a place is the likelier the more of the square lies inside the region.

        Args:
            count: The number of places to draw.
            generator: The source of randomness, which in an attack is `arena.generator`.

        Returns:
            The top left corners [count, 2], as (y, x).

        Example:
            >>> Patch(7, (32, 32), "7x7").random_corners(4, torch.Generator()).shape
            torch.Size([4, 2])
        """
        if self.region:
            drawn = weighted(generator, self._corner_weights.flatten(), count)
            return torch.stack(torch.unravel_index(drawn, self._corner_weights.shape), 1)
        return torch.stack([integers(generator, count, high=int(places)) for places in self.places], 1)

    @cached_property
    def _corner_weights(self) -> Tensor:
        assert self.region
        coverage = self.region.coverage(self.side)
        return (coverage / coverage.max()) ** 4

    def positions(self, corners: Tensor) -> Tensor:
        """Return the positions [edits, side²] of the squares with these top left corners [edits, 2], as (y, x)."""
        y, x = (corners[..., None] + torch.arange(self.side, device=corners.device)).unbind(1)
        return (y[:, :, None] * self.size[1] + x[:, None]).flatten(1)

    def edits(self, corners: Tensor, contents: Tensor) -> Edits:
        """Make the edits that paste square patches into images.

        Args:
            corners: The top left corners [edits, 2], as (y, x).
            contents: The patches [edits, 3, side, side], in [0, 1].

        Returns:
            One edit of side² pixels for each patch.

        Example:
            >>> Patch(2, (32, 32), "2x2").edits(torch.tensor([[0, 1]]), torch.ones(1, 3, 2, 2)).positions
            tensor([[ 1,  2, 33, 34]])
        """
        return Edits(self.positions(corners), contents.flatten(2).mT)

    def __str__(self) -> str:
        return self.budget


Threat = Pixels | Patch


def on_device(threat: Threat, device: torch.device) -> Threat:
    """The threat for edits that lie on this device."""
    if threat.region is None or threat.region.mask.device == device:
        return threat
    return replace(threat, region=Region(threat.region.mask.to(device)))


def _inside(region: Region | None, positions: Tensor) -> Tensor | bool:
    return region is None or region.allows(positions).all(1)


def parse_budgets(budgets: Budgets) -> list[str]:
    """Expand `4`, `"1,2,4"`, `"1-16"`, `"2%,5x5"` or a list of those into budgets with one canonical spelling."""
    text = ",".join(map(str, budgets)) if isinstance(budgets, Iterable) and not isinstance(budgets, str) else budgets
    found = list(
        dict.fromkeys(budget for part in str(text).strip(", ").split(",") for budget in _parse_part(part.strip()))
    )
    if len(set(map(kind_of, found))) > 1:
        raise CloBenchError(f"--budget {text} mixes pixels and patches. Run one threat at a time; write 1%,2% in full.")
    if len(found) > MAX_BUDGETS:
        raise CloBenchError(f"--budget names {len(found)} budgets, and the limit is {MAX_BUDGETS}.")
    return found


def _parse_part(part: str) -> list[str]:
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
    """Tell whether a parsed budget counts pixels or sizes a patch."""
    return "pixels" if budget.isdecimal() else "patch"


def threats_of(budgets: Sequence[str], size: tuple[int, int], region: Region | None = None) -> list[Threat]:
    """Turn parsed budgets into threats on images of this size, sorted from weakest to strongest."""
    return sorted(
        (threat_of(budget, size, region) for budget in budgets), key=lambda threat: (threat.count, str(threat))
    )


def threat_of(budget: str, size: tuple[int, int], region: Region | None = None) -> Threat:
    """Turn one parsed budget into a threat, and check that it fits images of this size."""
    if kind_of(budget) == "pixels":
        if int(budget) > size[0] * size[1]:
            raise CloBenchError(f"Budget {budget} is more pixels than images of {size[0]}×{size[1]} have.")
        return Pixels(int(budget), region)

    def side_for(percent: Decimal | int) -> int:
        return math.isqrt(int(percent * size[0] * size[1]) // 100)

    side = side_for(Decimal(budget[:-1])) if budget.endswith("%") else int(budget.partition("x")[0])
    largest = min(side_for(MAX_PERCENT), *size)
    if not 1 <= side <= largest:
        raise CloBenchError(
            f"Budget {budget} is a patch of {side}×{side}, and images of {size[0]}×{size[1]} "
            f"take patches from 1×1 to {largest}×{largest}, or {MAX_PERCENT}% at most."
        )
    return Patch(side, size, budget, region)
