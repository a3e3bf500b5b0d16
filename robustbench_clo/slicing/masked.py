"""Partitions whose slices are each classified under several masks, so that an edit cannot reverse a slice's vote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from robustbench_clo.core.threats import Patch, Pixels, Threat
from robustbench_clo.slicing.coverings import intervals
from robustbench_clo.slicing.interpolation import averaged, greyed
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.reach import reach


@dataclass(frozen=True, eq=False, repr=False)
class Masked(Partition):
    """Its slices are the first of a plain partition under each mask, then the second, and so on."""

    shown: Tensor = field(kw_only=True)
    """The pixels of a slice that each mask leaves, as [masks, 1, height, width]."""
    side: int = field(kw_only=True)
    """In each slice, some mask hides any square of this side."""
    fill: Callable[[Tensor, Tensor], Tensor] = field(kw_only=True)

    def __len__(self) -> int:
        return super().__len__() * len(self.shown)

    def cut(self, images: Tensor, chosen: Tensor | None = None) -> Tensor:
        shown = self.on(images.device, "shown")
        if chosen is None:
            return self.fill(super().cut(images)[:, :, None], shown).flatten(1, 2)
        return self.fill(super().cut(images, chosen // len(shown)), shown[chosen % len(shown)])

    def holding(self, marks: Tensor) -> Tensor:
        return (super().cut(marks)[:, :, None] * self.on(marks.device, "shown")).flatten(3).any(3).flatten(1)

    def worst_loss(self, threats: Sequence[Threat]) -> Tensor:
        """How far each threat can lower a lead: by 1 in a slice where a mask hides the edit, and else by up to 2."""
        one_pixel, *reached = reach(self._plain, [Pixels(1), *threats]).tolist()
        losses = [
            min(threat.count * one_pixel, slices * (1 if isinstance(threat, Patch) and threat.side <= self.side else 2))
            for threat, slices in zip(threats, reached, strict=True)
        ]
        return torch.tensor(losses)

    @cached_property
    def _plain(self) -> Partition:
        return Partition(self.name, self.size, self.rows, self.columns)


def masked_grids(grids: Partition, masks: int) -> Masked:
    """Each mask hides scattered pixels of a grid, which get the mean of their neighbours."""
    y, x = _places(grids.rows), _places(grids.columns)
    groups = ((2 if masks <= 4 else 4) * y[:, None] + x) % masks
    return _masked(grids, groups != torch.arange(masks).view(-1, 1, 1, 1), 1, averaged)


def masked_bands(bands: Partition, most_masks: int, side: int) -> Masked:
    """Each mask turns some adjacent rows of a band grey."""
    return _masked(bands, ~intervals(bands.size[0], side, most_masks)[:, None, :, None], side, greyed)


def _masked(plain: Partition, shown: Tensor, side: int, fill: Callable[[Tensor, Tensor], Tensor]) -> Masked:
    name = f"{plain.name} under {len(shown)} masks"
    return Masked(name, plain.size, plain.rows, plain.columns, shown=shown, side=side, fill=fill)


def _places(lines: Tensor) -> Tensor:
    """Each line's place in a grid. Where some grid repeats its last line, one mask must hide both copies."""
    length = lines.shape[1]
    is_repeated = length > 1 and bool((lines[:, -1] == lines[:, -2]).any())
    return torch.arange(length).clamp(max=length - 1 - is_repeated)
