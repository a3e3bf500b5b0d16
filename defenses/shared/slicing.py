"""What the defenses share that cut an image into slices, and run a network on each."""

import copy
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size
from robustbench_clo.data.framing import MAX_SIDE
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.models.volumetric import to_3d
from robustbench_clo.models.wrappers import Upscale, resizing
from robustbench_clo.slicing.candidates import Scaling
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.prosis import Prosis

Resize = Annotated[int, Field(ge=1, le=MAX_SIDE)] | None
"""The side to which each slice is scaled. Scaling follows the cut, so that a pixel does not leak into more slices."""
Sides = Annotated[str, Field(pattern=r"^[1-9]\d{0,3}x[1-9]\d{0,3}$")]
"""A height and a width, as in 96x32."""


def input_size(partition: Partition, resize: Resize | Sides) -> Size:
    """The height and width of what the network sees."""
    if not resize:
        return partition.slice_size
    sides = [int(side) for side in str(resize).split("x")]
    if max(sides) > MAX_SIDE:
        raise CloBenchError(f"resize={resize} is too large. Give sides of at most {MAX_SIDE}.")
    return sides[0], sides[-1]


def sliced(
    classifier: nn.Module,
    partition: Partition,
    resize: Resize | Sides,
    vote: bool,
    depth: int = 1,
    ranking: Prosis | None = None,
    sample: int | None = None,
) -> Sliced:
    """Wrap the classifier so that it runs on the partition's slices, and joins their answers."""
    network = on_slices(classifier, partition, resize, depth)
    return Sliced(partition, network, vote, ranking, input_size(partition, resize), sample)


class NearestUpscale(Upscale):
    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(images, self.size, mode="nearest")


class TwoViews(Upscale):
    """Scales each slice bilinearly, and its mirror image by repeating pixels. A network errs differently on the two."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([super().forward(images), F.interpolate(images, self.size, mode="nearest").flip(3)])


class MeanOfTwoViews(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return logits.unflatten(0, (2, -1)).mean(0)  # type: ignore[no-any-return]


def on_slices(
    classifier: nn.Module, partition: Partition, resize: Resize | Sides, depth: int = 1, scaling: Scaling = "bilinear"
) -> nn.Module:
    """The classifier's 3D counterpart, behind the scaling of the slices."""
    size = input_size(partition, resize)
    try:
        network = to_3d(classifier, size, len(partition), depth)
    except CloBenchError:
        if not resize or not _transformers_in(classifier, size):
            raise
        network = to_3d(_with_input_size(classifier, size), size, len(partition), depth)
    if scaling == "both":
        return nn.Sequential(TwoViews(size), network, MeanOfTwoViews())
    if scaling == "nearest":
        return nn.Sequential(NearestUpscale(size), network)
    return resizing(network, size if resize else None)


def _transformers_in(classifier: nn.Module, size: Size) -> list[Any]:
    """timm's vision transformers inside the classifier whose position embeddings can be resampled for this size."""
    layers: list[Any] = [each for each in classifier.modules() if hasattr(each, "set_input_size")]
    tiled = ((each, each.patch_embed.patch_size) for each in layers if getattr(each, "pos_embed", None) is not None)
    return [each for each, (height, width) in tiled if size[0] % height == size[1] % width == 0]


def _with_input_size(classifier: nn.Module, size: Size) -> nn.Module:
    resized = copy.deepcopy(classifier)
    for transformer in _transformers_in(resized, size):
        is_trained = transformer.pos_embed.requires_grad
        transformer.set_input_size(img_size=size)
        transformer.pos_embed.requires_grad_(is_trained)
    return resized
