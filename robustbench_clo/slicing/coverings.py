"""Sets of masks of which one hides any edit. docs/certifying.md has the proofs."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product

import torch
from torch import Tensor

from robustbench_clo.core.types import Size

USUAL = {1: (1, 5), 2: (1, 2), 3: (2, 2), 4: (2, 2), 5: (3, 2)}
"""For each number of pixels, the parts and the order that leave the most of an image with 28 to 60 masks.

Stored models and results depend on them, so they must not change.
"""
MOST_MASKS, MOST_GUESSES = 256, 2**16
"""A label is found by trying every guess at the groups that an edit lies in."""


@dataclass(frozen=True)
class Covering:
    """A covering design, in which any 2N pixels lie under one mask.

    The pixels are dealt into groups, and the groups into equal parts. The groups of a part are the points of an affine
    space over the integers modulo the prime `order`. A mask hides one hyperplane of one part, and all other parts.
    """

    pixels: int
    parts: int
    order: int

    @property
    def dimension(self) -> int:
        """Some part holds at most this many of any 2N groups, and so many points always lie in a hyperplane."""
        return max(1, 2 * self.pixels // self.parts)

    @property
    def groups(self) -> int:
        return int(self.parts * self.order**self.dimension)

    @property
    def masks(self) -> int:
        return self.order * (self.groups - self.parts) // (self.order - 1)

    @property
    def guesses(self) -> int:
        return math.comb(self.groups, self.pixels)

    @property
    def is_affordable(self) -> bool:
        return self.masks <= MOST_MASKS and self.guesses <= MOST_GUESSES

    @cached_property
    def shown(self) -> Tensor:
        """Which groups each mask leaves, as [masks, groups]."""
        points = torch.tensor([*product(range(self.order), repeat=self.dimension)])
        normals = torch.stack([each for each in points[1:] if each[each > 0][0] == 1])
        off_plane = (normals @ points.T % self.order)[:, None] != torch.arange(self.order)[:, None]
        return torch.block_diag(*[off_plane.flatten(0, 1)] * self.parts)  # type: ignore[no-any-return]

    def hiding(self) -> Tensor:
        """For each choice of N groups, which masks hide them all, as [guesses, masks]."""
        guesses = torch.tensor([*combinations(range(self.groups), self.pixels)])
        return ~self.shown.T[guesses].any(1)

    def layout(self, size: Size) -> Tensor:
        """Each pixel's group. Any layout is sound, and this one keeps the gaps that a mask leaves narrow."""
        y, x = torch.meshgrid(*map(torch.arange, size), indexing="ij")
        group, diagonal = (y + x) % self.parts, (y + x) // self.parts
        for digit in range(self.dimension):
            coordinate = diagonal - x if digit % 2 else diagonal
            group = group * self.order + coordinate // self.order ** (digit // 2) % self.order
        return group


def intervals(length: int, side: int, count: int) -> Tensor:
    """At most `count` masks [masks, length] along one axis, such that any `side` adjacent pixels lie within one."""
    stride = math.ceil((length - side + 1) / count)
    width = side + stride - 1
    starts = torch.arange(0, length - side + 1, stride).clamp(max=length - width)
    offsets = torch.arange(length) - starts[:, None]
    return (offsets >= 0) & (offsets < width)
