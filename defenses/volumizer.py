"""The certified volumizer: independent slices vote, which proves how many pixels or how large a patch it withstands."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field
from torch import nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size
from robustbench_clo.models.early_vote import EarlyVote
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.plugins.options import ONLY_IF_GIVEN
from robustbench_clo.slicing import partitions
from robustbench_clo.slicing.candidates import Scaling
from robustbench_clo.slicing.masked import masked_bands, masked_grids
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.rules import RuleName

from .shared.slicing import Resize, Sides, input_size, on_slices
from .shared.squares import patch_side

Count = Annotated[int, Field(ge=1)]
DEFAULT_GRID = "4"
"""The grid to use if no partition is named. Stored models and results depend on it, so it must not change."""


@dataclass(frozen=True)
class Volumizer:
    grid: Annotated[str, Field(pattern=r"^[1-9]\d{0,3}([xX×][1-9]\d{0,3})?$")] | None = None
    tiles: Count | None = None
    bands: Count | None = None
    stride: Count = 1
    resize: Resize | Sides = None
    sample: Count = 1
    """How many slices of each image a training step sees. Slices are alike, so more images teach more."""
    vote: Annotated[RuleName | None, ONLY_IF_GIVEN] = None
    """The voting rule. With one, the output marks only the winner. Without, it counts the votes for a plurality."""
    scaling: Annotated[Scaling, ONLY_IF_GIVEN] = "bilinear"
    """How `resize` scales a slice. With `both` it runs twice, once as a mirror image, and its logits are averaged."""
    masks: Annotated[int | None, Field(ge=2, le=16), ONLY_IF_GIVEN] = None
    """How many masks each slice is classified under. It votes only if they agree, which halves an edit's effect."""
    patch: Annotated[str | None, ONLY_IF_GIVEN] = None
    """The largest patch that the masks of bands hide, written as a budget such as 5x5 or 2%."""

    version: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if sum(choice is not None for choice in (self.grid, self.tiles, self.bands)) > 1:
            raise CloBenchError("The volumizer takes one of grid, tiles and bands.")
        if self.stride != 1 and not self.bands:
            raise CloBenchError("The volumizer's stride is for bands.")
        if self.masks and (self.tiles or self.vote not in (None, "knockout")):
            raise CloBenchError("The volumizer's masks are for grids or bands, with vote=knockout.")
        if self.patch and not (self.masks and self.bands):
            raise CloBenchError("The volumizer's patch is for bands with masks.")
        if self.scaling != "bilinear" and not self.resize:
            raise CloBenchError("The volumizer's option scaling says how to resize. Give resize too.")

    def partition(self, size: Size) -> Partition:
        if self.tiles:
            return partitions.tiles(size, self.tiles)
        if self.bands:
            bands = partitions.bands(size, self.bands, self.stride)
            return masked_bands(bands, self.masks, patch_side("volumizer", self.patch, size)) if self.masks else bands
        steps = str(self.grid or DEFAULT_GRID).lower().replace("×", "x").split("x")
        grids = partitions.grids(size, (int(steps[0]), int(steps[-1])))
        return masked_grids(grids, self.masks) if self.masks else grids

    def input_size(self, size: Size) -> Size:
        return input_size(self.partition(size), self.resize)

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        partition, network_size = self.partition(size), self.input_size(size)
        network = on_slices(classifier, partition, self.resize, scaling=self.scaling)
        if self.vote is None and not self.masks:
            return Sliced(partition, network, True, network_size=network_size, sample=self.sample)
        return EarlyVote(partition, network, self.vote or "knockout", network_size, self.sample)
