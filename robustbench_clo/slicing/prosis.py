"""PROSIS: cuts an image into patches, ranks them by a measure, and lays them out again or stacks them."""

from collections.abc import Sequence
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn

from robustbench_clo import measures
from robustbench_clo.core.edits import to_bytes
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size
from robustbench_clo.measures.names import IMAGE_MEASURES, measure_named
from robustbench_clo.slicing.partitions import Partition, tiles

CONTROLS = dict.fromkeys(("raster", "random"), "")
"""These orders ignore the patches' content, and so serve as controls for the measures."""
PATCHES_A_SIDE = 4
"""By default this many patches span the image's shorter side. Stored models depend on the value."""


class Prosis(nn.Module):
    """The PROSIS transform, which cuts each image into patches and sorts them by a measure.

    Images are [n, 3, height, width], as uint8 or in [0, 1]. If the patch size does not divide the image, a volume's
    last patches repeat their edge, and a 2D output leaves the remaining border in place. Gradients flow to every pixel,
    but not through the ranks.

    Args:
        patch: The side of a patch in pixels. The default is a quarter of the image's shorter side.
        measure: An image measure from `clo-bench list measures`, or `raster` or `random` for a fixed order.
        output: `3d` stacks the sorted patches into volumes [n, patches, 3, patch, patch], and `2d` lays them out as
            images of the input's shape.
        order: `star` compares all patches with one reference, and `chain` compares each with the one chosen before.
        reverse: Whether to put the least similar patches first.
        reference: A patch's number in raster order, or a patch [3, patch, patch]. The default is each image's patch of
            lowest entropy.
        bins: The number of grey levels in histograms. The default is the side of a patch.
        seed: The seed of the `random` order.

    Example:
        >>> Prosis(8, "mi", output="3d")(torch.rand(4, 3, 32, 32)).shape
        torch.Size([4, 16, 3, 8, 8])
    """

    def __init__(
        self,
        patch: int | None = None,
        measure: str = "mi",
        *,
        output: Literal["2d", "3d"] = "3d",
        order: Literal["star", "chain"] = "star",
        reverse: bool = False,
        reference: int | Tensor | None = None,
        bins: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if output not in ("2d", "3d") or order not in ("star", "chain"):
            raise CloBenchError(f"PROSIS takes output 2d or 3d and order star or chain, not {output!r} and {order!r}.")
        self.patch, self.measure = patch, measure_named(measure, IMAGE_MEASURES | CONTROLS)
        self.output, self.order, self.reverse, self.bins, self.seed = output, order, reverse, bins, seed
        self._partitions: dict[object, Partition] = {}
        """Partitions are reused, since each keeps a copy of its positions on the GPU."""
        self.reference = nn.Buffer(reference) if isinstance(reference, Tensor) else reference

    @property
    def depends_on_content(self) -> bool:
        return self.measure not in CONTROLS

    def partition(self, size: Size) -> Partition:
        """Return the tiling of an image of this size. With 2D output it leaves out a border of partial patches."""
        side = max(1, min(size) // PATCHES_A_SIDE) if self.patch is None else self.patch
        if self.output == "2d" and 0 < side <= min(size):
            size = size[0] - size[0] % side, size[1] - size[1] % side
        if (size, side) not in self._partitions:
            self._partitions[size, side] = tiles(size, side)
        partition = self._partitions[size, side]
        if isinstance(self.reference, int) and not 0 <= self.reference < len(partition):
            raise CloBenchError(f"reference={self.reference} is no patch: {partition} are 0 to {len(partition) - 1}.")
        return partition

    def positions(self, size: Sequence[int]) -> Tensor:
        """Return the positions `y * width + x` of each patch's pixels in an image, as [patches, patch²]."""
        partition = self.partition((size[0], size[1]))
        return (partition.positions // partition.size[1] * size[1] + partition.positions % partition.size[1]).flatten(1)

    def rank(self, images: Tensor) -> Tensor:
        """Sort each image's patches by the measure.

        Args:
            images: Images [n, 3, height, width], as uint8 or in [0, 1].

        Returns:
            The patches' numbers in raster order [n, patches], sorted from the first rank to the last.

        Example:
            >>> Prosis(16, "raster", reverse=True).rank(torch.rand(1, 3, 32, 32))
            tensor([[3, 2, 1, 0]])
        """
        partition, inside = self.tiled(images)
        if not self.depends_on_content:
            fixed = _fixed_order(len(partition), self.seed if self.measure == "random" else None, images.device)
            return (fixed.flip(0) if self.reverse else fixed.clone()).expand(len(images), -1)
        patches = partition.cut(inside if images.dtype == torch.uint8 else to_bytes(inside))
        reference = patches[:, self.reference] if isinstance(self.reference, int) else self.reference
        chain, reverse = self.order == "chain", self.reverse
        return measures.order(self.measure, patches, chain=chain, reverse=reverse, reference=reference, bins=self.bins)

    def forward(self, images: Tensor, ranks: Tensor | None = None) -> Tensor:
        """Rearrange the images' patches by `ranks`, which by default are those of `rank(images)`."""
        ranks = self.rank(images) if ranks is None else ranks
        partition, inside = self.tiled(images)
        volume = partition.cut(inside, ranks)
        if self.output == "3d":
            return volume
        laid_out = images.clone()
        laid_out[..., : partition.size[0], : partition.size[1]] = partition.paste(volume)
        return laid_out

    def invert(self, output: Tensor, ranks: Tensor, size: Size | None = None) -> Tensor:
        """Recover the images from the transform's output.

        Args:
            output: The volumes or images that the transform returned.
            ranks: The ranks [n, patches] of the original images.
            size: The original height and width, which only volumes need.

        Returns:
            The original images [n, 3, height, width].

        Example:
            >>> prosis, images = Prosis(8), torch.rand(4, 3, 32, 32)
            >>> torch.equal(prosis.invert(prosis(images), prosis.rank(images), (32, 32)), images)
            True
        """
        places = ranks.argsort(1)
        if self.output == "2d":
            return self.forward(output, places)
        if size is None:
            raise CloBenchError("Give the images' size to invert a volume.")
        return self.partition(size).paste(output.take_along_dim(places[..., None, None, None], 1))

    def tiled(self, images: Tensor) -> tuple[Partition, Tensor]:
        """Return the partition, and the part of the images that it covers."""
        if images.ndim != 4 or images.shape[1] != 3:
            raise CloBenchError(f"PROSIS takes images [n, 3, height, width], not {tuple(images.shape)}.")
        partition = self.partition((images.shape[2], images.shape[3]))
        return partition, images[..., : partition.size[0], : partition.size[1]]

    def extra_repr(self) -> str:
        names = "patch", "measure", "output", "order", "reverse", "reference", "bins", "seed"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


@cache
def _fixed_order(count: int, seed: int | None, device: torch.device) -> Tensor:
    if seed is None:
        return torch.arange(count, device=device)
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).to(device)
