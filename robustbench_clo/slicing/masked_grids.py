"""Grids whose slices are each classified under several masks, so that one pixel cannot turn a slice's vote around."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from robustbench_clo.core.types import Size
from robustbench_clo.slicing.interpolation import averaged
from robustbench_clo.slicing.partitions import Partition, grids


@dataclass(frozen=True, eq=False, repr=False)
class MaskedGrids(Partition):
    """Its slices are the first grid under each mask, then the second, and so on. One mask hides each pixel."""

    masks: int = 2

    def __len__(self) -> int:
        return super().__len__() * self.masks

    @cached_property
    def shown(self) -> Tensor:
        """The pixels of a grid that each mask leaves, as [masks, 1, height, width]."""
        y, x = map(_places, (self.rows, self.columns))
        return ((2 if self.masks <= 4 else 4) * y[:, None] + x) % self.masks != torch.arange(self.masks).view(
            -1, 1, 1, 1
        )

    def cut(self, images: Tensor, chosen: Tensor | None = None) -> Tensor:
        shown = self.shown.to(images.device)
        if chosen is None:
            return averaged(super().cut(images)[:, :, None], shown).flatten(1, 2)
        return averaged(super().cut(images, chosen // self.masks), shown[chosen % self.masks])


def masked_grids(size: Size, steps: Size, masks: int) -> MaskedGrids:
    plain = grids(size, steps)
    return MaskedGrids(f"{plain.name} under {masks} masks", size, plain.rows, plain.columns, masks)


def _places(lines: Tensor) -> Tensor:
    """Each line's place in a grid. Where some grid repeats its last line, one mask must hide both copies."""
    length = lines.shape[1]
    is_repeated = length > 1 and bool((lines[:, -1] == lines[:, -2]).any())
    return torch.arange(length).clamp(max=length - 1 - is_repeated)
