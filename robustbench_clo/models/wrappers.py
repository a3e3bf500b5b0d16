"""Steps that belong inside a classifier, so that every attack passes through them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from robustbench_clo.core.edits import luma

type Preprocessing = dict[str, Any]
"""A timm data config: the input size, crop, interpolation, mean and standard deviation."""
type ClassNames = Sequence[str] | None


class Normalisation(NamedTuple):
    """What is subtracted from images in [0, 1], and what they are then divided by, for all channels or for each."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def tensors(self) -> list[Tensor]:
        return [torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1) for values in self]

    def register_in(self, module: nn.Module) -> None:
        for name, tensor in zip(self._fields, self.tensors(), strict=True):
            module.register_buffer(name, tensor)


NONE = Normalisation((0.0,), (1.0,))


class LostFingerprints(BaseModel, frozen=True):
    """The data that a model was trained on, for a model folder whose fingerprints of those images were deleted."""

    dataset: str | None
    split: str | None
    """The split that `evaluate` opens by default."""
    test_images: int
    """How many images of that split are known to be new to the model."""


class Described(nn.Module):
    """A classifier that knows its name, its classes and, from a timm data config, how to crop photos."""

    trained_on: frozenset[int] = frozenset()
    """Fingerprints of its training images, where they are known."""
    lost_fingerprints: Sequence[LostFingerprints] = ()
    class_descriptions: Mapping[str, str] | None = None
    """Readable descriptions of class names that are codes, such as WordNet ids."""
    history: Sequence[Any] = ()
    """Its training history, if it comes from a model folder."""
    defense: str | list[str] | None = None
    """The defenses that it was trained with."""
    assumed: Normalisation | None = None
    """Its normalisation, if that was neither published with its weights nor given by the user."""
    notes: tuple[str, ...] = ()
    """The choices that were made in loading it, for the notes under the results."""

    def __init__(self, network: nn.Module, tag: str, preprocessing: Preprocessing, class_names: ClassNames) -> None:
        super().__init__()
        self.network, self.tag, self.preprocessing, self.class_names = network, tag, preprocessing, class_names


def training_images(network: nn.Module) -> frozenset[int]:
    """The fingerprints of the training images of every trained model inside the network."""
    return frozenset().union(*(layer.trained_on for layer in network.modules() if isinstance(layer, Described)))


def lost_fingerprints(network: nn.Module) -> list[LostFingerprints]:
    """The training data of those models inside the network whose fingerprints were deleted."""
    layers = (layer for layer in network.modules() if isinstance(layer, Described))
    return list(dict.fromkeys(lost for layer in layers for lost in layer.lost_fingerprints))


class Normalized(Described):
    """A network with its own normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, tag: str, preprocessing: Preprocessing, class_names: ClassNames) -> None:
        super().__init__(network, tag, preprocessing, class_names)
        Normalisation(preprocessing["mean"], preprocessing["std"]).register_in(self)

    def forward(self, images: Tensor) -> Any:
        return self.network((images - self.mean) / self.std)


class Standardized(nn.Module):
    """A user's own network behind --mean and --std. Unlike `Normalized`, it knows nothing of its input's size."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, normalisation: Normalisation) -> None:
        super().__init__()
        self.network = network
        self.class_names = getattr(network, "class_names", None)
        self.class_descriptions = getattr(network, "class_descriptions", None)
        normalisation.register_in(self)

    def forward(self, images: Tensor) -> Any:
        return self.network(((images - self.mean) / self.std).to(images.dtype))


class Upscale(nn.Module):
    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(images, self.size, mode="bilinear")

    def extra_repr(self) -> str:
        return str(self.size)


class Restrict(nn.Module):
    """Lowers the logits of all other classes below those of the given ones. Class indices do not change."""

    allowed: Tensor

    def __init__(self, classes: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.register_buffer("allowed", torch.isin(torch.arange(outputs), torch.tensor(classes)))

    def forward(self, logits: Tensor) -> Tensor:
        return torch.where(self.allowed.to(logits.device), logits, logits.detach().amin(1, keepdim=True) - 1)


def resizing(network: nn.Module, size: tuple[int, int] | None) -> nn.Module:
    """The network behind a step that resizes images to `size`, or the network itself if there is no size."""
    return nn.Sequential(Upscale(size), network) if size else network


class ToGrey(nn.Module):
    """Turns RGB images into the one channel that a grey model takes. Edits on such a classifier are grey too."""

    def forward(self, images: Tensor) -> Tensor:
        return luma(images.movedim(1, -1)).movedim(-1, 1)
