"""Puts a defense around a network, and keeps the two together as a trained model."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from robustbench_clo.data.framing import Framing
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.models.wrappers import Described, Upscale, resizing
from robustbench_clo.partitions import Size
from robustbench_clo.protocols import Defense, Slicing
from robustbench_clo.registry import Plugin


def defend(plugin: Plugin[Defense], network: nn.Module, size: Size, upscale: Size | None) -> nn.Module:
    """A defense sees the attacker's image, so the network's upscaling comes after it. Slices get none."""
    defense: Any = plugin.instance
    classifier = network if isinstance(defense, Slicing) else resizing(network, upscale)
    options = {"size": size} if "size" in inspect.signature(defense.wrap).parameters else {}
    with explained(f"The defense {plugin.name} failed"):
        return defense.wrap(classifier, **options)  # type: ignore[no-any-return]


def refuse_upscaled_cut(plugin: Plugin[Defense] | None, framing: Framing) -> None:
    if plugin and isinstance(plugin.instance, Slicing) and framing.upscale:
        raise CloBenchError("--size would upscale the images before they are cut. Use the defense's option resize.")


def network_pixels(classifier: nn.Module, size: Size) -> int:
    """How many pixels the network runs on for one image of this size."""
    for layer in classifier.modules():
        if isinstance(layer, Sliced):
            return len(layer.partition) * math.prod(layer.network_size)
        if isinstance(layer, Upscale):
            return math.prod(layer.size)
    return math.prod(size)


class Defended(Described):
    """A network that was trained inside its defense. `network` is the two together."""

    def __init__(
        self, network: nn.Module, defense: str, tag: str, preprocessing: dict[str, Any], class_names: Sequence[str]
    ) -> None:
        super().__init__(network, tag, preprocessing, class_names)
        self.defense = defense

    def forward(self, images: Tensor) -> Any:
        return self.network(images)


def core_of(classifier: nn.Module) -> nn.Module:
    """The module whose output is the classifier's, and whose hooks therefore speak for it."""
    return classifier.network if type(classifier) is Defended else classifier
