"""Puts a defense around a network, and keeps the two together as a trained model."""

import inspect
import math
from typing import Any

from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.types import Size
from robustbench_clo.data.framing import Framing
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.models.wrappers import ClassNames, Described, Preprocessing, Upscale, resizing
from robustbench_clo.plugins.chains import Chain, Stored
from robustbench_clo.plugins.protocols import Fitted


def defend(defenses: Chain, network: nn.Module, size: Size, upscale: Size | None) -> nn.Module:
    """Wrap the network in its defenses, with the first one outermost.

    A defense sees the image that the attacker edits, so upscaling comes after it. Slices are not upscaled.
    """
    classifier = network if defenses.slices else resizing(network, upscale)
    for link, input_size in reversed(list(zip(defenses.links, defenses.sizes(size), strict=False))):
        if input_size != size and isinstance(link.instance, Fitted):
            raise CloBenchError(f"{link.name} is fitted on whole images. Name it before the defense that cuts them.")
        options = {"size": input_size} if "size" in inspect.signature(link.instance.wrap).parameters else {}
        with explained(f"The defense {link.name} failed"):
            classifier = link.instance.wrap(classifier, **options)
        if not isinstance(classifier, nn.Module):
            raise CloBenchError(f"The defense returned a {type(classifier).__name__}. `wrap` must return a module.")
    return classifier


def refuse_upscaled_cut(defenses: Chain, framing: Framing) -> None:
    """Refuse --size together with a defense that cuts images into slices."""
    if defenses.slices and framing.upscale:
        raise CloBenchError("--size would upscale the images before they are cut. Use the defense's option resize.")


def network_size(classifier: nn.Module, size: Size) -> Size:
    """The size of the network's input, after any upscaling, for an image of this size."""
    return next((layer.size for layer in classifier.modules() if isinstance(layer, Upscale)), size)


def network_pixels(classifier: nn.Module, size: Size) -> int:
    """How many pixels the network runs on for one image of this size."""
    for layer in classifier.modules():
        if isinstance(layer, Sliced):
            return len(layer.partition) * math.prod(layer.network_size)
    return math.prod(network_size(classifier, size))


class Defended(Described):
    """A model that was trained inside its defense. `network` is the defense wrapped around the network."""

    def __init__(
        self, network: nn.Module, defense: Stored, tag: str, preprocessing: Preprocessing, class_names: ClassNames
    ) -> None:
        super().__init__(network, tag, preprocessing, class_names)
        self.defense = defense

    def forward(self, images: Tensor) -> Any:
        return self.network(images)


def core_of(classifier: nn.Module) -> nn.Module:
    """The module that gives the classifier's output. Only its defense hooks describe the whole classifier."""
    return classifier.network if type(classifier) is Defended else classifier
