"""Lists the certified defenses that are worth trying for a budget, as the specs that `--defense` takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.core.types import Size
from robustbench_clo.slicing import partitions
from robustbench_clo.slicing.coverings import USUAL
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.reach import reach
from robustbench_clo.slicing.rules import RuleName

Scaling = Literal["bilinear", "nearest", "both"]

AUTOMATIC = "volumizer"
"""The spec that leaves the partition to be chosen. In stored results it stands for `volumizer:grid=4`."""
GRIDS = [(rows, columns) for rows in range(2, 33) for columns in (rows, rows + 1) if columns <= 32]
MOST_GRIDS = 4
BANDS_ACROSS = 4, 6, 10
"""A band is about the image's width divided by one of these."""
LARGEST_GRID_FOR_PATCHES = 16
MASKS, MASKED_PIXELS = (6, 5, 4, 3), 2**23
"""PatchCleanser gets the most masks along each axis whose pairs have no more than this many pixels in all."""
GRID_MASKS, BAND_MASKS, SLICED_PIXELS = (16, 8, 4), 7, 2**21
"""Slices get masks only while the network's inputs for one image stay within this many pixels."""


@dataclass(frozen=True)
class Cut:
    option: str
    """The volumizer's option for this partition, such as `grid=3x4`."""
    partition: Partition

    def spec(self, resize: Size | None, rule: RuleName, scaling: Scaling = "bilinear") -> str:
        is_scaled = resize and resize != self.partition.slice_size
        method = f",scaling={scaling}" * (scaling != "bilinear")
        scaled = f",resize={_sides(resize)}{method}" if resize and is_scaled else ""
        return f"volumizer:{self.option}{scaled},vote={rule}"


def cuts_for(threats: Sequence[Threat], size: Size, spare: Sequence[float]) -> list[Cut]:
    """The partitions that can certify at least the weakest threat, fewest slices first.

    N pixels need 2N + 1 slices. Each factor in `spare` asks for a grid with that many times as many.
    """
    fitting = [each for each in GRIDS if each[0] <= size[0] and each[1] <= size[1]]
    if isinstance(threats[0], Patch):
        widths = dict.fromkeys(max(1, size[1] // across) for across in BANDS_ACROSS)
        small = [_grid(size, each) for each in fitting if math.prod(each) <= LARGEST_GRID_FOR_PATCHES]
        return _sufficient(small, threats)[:1] + _sufficient([_bands(size, width) for width in widths], threats)
    wanted = [factor * (2 * threat.count + 1) for threat in threats for factor in spare]
    steps = sorted({next((each for each in fitting if math.prod(each) >= count), fitting[-1]) for count in wanted})
    if len(steps) > MOST_GRIDS:
        steps = [steps[at * (len(steps) - 1) // MOST_GRIDS] for at in range(MOST_GRIDS)]
    return _sufficient([_grid(size, each) for each in steps], threats)


def masking_for(threats: Sequence[Threat], network_pixels: int) -> list[str]:
    """The masking defense for the largest threat. For many pixels there is none, since votes of slices do better."""
    if not isinstance(largest := threats[-1], Patch):
        return [f"covering:pixels={largest.count}"] if largest.count in USUAL else []
    masks = next((each for each in MASKS if math.comb(each**2 + 1, 2) * network_pixels <= MASKED_PIXELS), MASKS[-1])
    return [f"patchcleanser:patch={largest.shape},masks={masks}"]


def under_masks(cut: Cut, threats: Sequence[Threat], resize: Size | None) -> list[str]:
    """The same cut with masked slices, unless that costs too much or a covering takes the budget."""
    largest, spec, size = threats[-1], cut.spec(resize, "knockout"), cut.partition.slice_size
    most = min(partitions.MAX_SLICES, SLICED_PIXELS // math.prod(resize or size)) // len(cut.partition)
    if isinstance(largest, Patch):
        fits = cut.option.startswith("bands") and most >= BAND_MASKS
        return [f"{spec},masks={BAND_MASKS},patch={largest.shape}"] if fits else []
    if largest.count in USUAL:
        return []
    return [f"{spec},masks={count}" for count in GRID_MASKS if count <= min(most, math.prod(size))][:1]


def _sufficient(cuts: Sequence[Cut], threats: Sequence[Threat]) -> list[Cut]:
    return [cut for cut in cuts if 2 * reach(cut.partition, threats[:1]) < len(cut.partition)]


def _grid(size: Size, steps: Size) -> Cut:
    return Cut(f"grid={_sides(steps)}", partitions.grids(size, steps))


def _bands(size: Size, width: int) -> Cut:
    stride = max(1, width // 2)
    return Cut(f"bands={width},stride={stride}", partitions.bands(size, width, stride))


def _sides(size: Size) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"
