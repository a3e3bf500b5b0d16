"""What the defenses share that cut an image into slices, and run a network on each."""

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
"""The side to which each slice is scaled. Scaling follows the cut, so that a pixel does not leak into more slices."""


def input_size(partition: Partition, resize: Resize) -> Size:
    """The height and width of what the network sees."""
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
    """Wrap the classifier's 3D counterpart so that it runs on the partition's slices."""
    size = input_size(partition, resize)
    network = resizing(to_3d(classifier, size, len(partition), depth), size if resize else None)
    return Sliced(partition, network, vote, ranking, size, sample)
