"""How the defenses that cut an image put a network behind its slices."""

from typing import Annotated

from pydantic import Field
from torch import nn

from robustbench_clo.core.types import Size
from robustbench_clo.data.framing import MAX_SIDE
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.models.volumetric import to_3d
from robustbench_clo.models.wrappers import resizing
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.prosis import Prosis

Resize = Annotated[int, Field(ge=1, le=MAX_SIDE)] | None
"""The side to which each slice is scaled. That comes after the cut, or one pixel would reach many slices."""


def input_size(partition: Partition, resize: Resize) -> Size:
    return (resize, resize) if resize else partition.slice_size


def sliced(
    classifier: nn.Module,
    partition: Partition,
    resize: Resize,
    vote: bool,
    depth: int = 1,
    ranking: Prosis | None = None,
    sample: int | None = None,
) -> Sliced:
    size = input_size(partition, resize)
    network = resizing(to_3d(classifier, size, len(partition), depth), size if resize else None)
    return Sliced(partition, network, vote, ranking, size, sample)
