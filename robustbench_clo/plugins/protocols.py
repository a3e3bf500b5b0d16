"""What the harness asks of a plugin. A plugin is a class whose constructor takes its options."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from robustbench_clo.core.threats import Threat


@runtime_checkable
class Defense(Protocol):
    @property
    def version(self) -> int:
        """Raise it when results change, so that old records are not reused."""

    @property
    def wrap(self) -> Callable[..., nn.Module]:
        """From a classifier to the defended one, again from RGB images in [0, 1] to logits.

        If it has a parameter `size`, it is told the images' height and width.
        """


@runtime_checkable
class Slicing(Protocol):
    """A defense that shows the network parts of the image, which are not upscaled."""

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The height and width of those parts. `train` builds the network for them."""


@runtime_checkable
class Fitted(Protocol):
    """A defense with weights or images of its own, which `train` has it learn once the network is trained."""

    def fit_to(self, classifier: nn.Module, images: Tensor, labels: Tensor, report: Callable[[float], None]) -> None:
        """`classifier` is the whole model, frozen, with this defense's module in it. Images are uint8, on the CPU."""


@runtime_checkable
class Hardening(Protocol):
    """A defense that trains the network on attacked images."""

    def adversary(self, size: tuple[int, int], classes: int) -> nn.Module:
        """From a `AdversaryView`, a batch in [0, 1] and its labels to the images to train on.

        Adam applies any gradients that it leaves on its own parameters. It is checkpointed, but no part of the model.
        """


# The rest are hooks of the module that `wrap` returns.


@runtime_checkable
class InParts(Protocol):
    """Training takes the mean cross-entropy over the parts: the patch-wise loss, PAL."""

    def parts(self, images: Tensor) -> Tensor:
        """Logits [images, parts, classes]."""

    def join(self, parts: Tensor) -> Tensor:
        """In eval mode, `join(parts(images))` is the module's output."""


@runtime_checkable
class Smooth(Protocol):
    def search_scores(self, images: Tensor) -> Tensor:
        """Scores with the output's argmax that change gradually. Attacks see these, and the verifier does not."""


@runtime_checkable
class Certifies(Protocol):
    """A method `uncertified(images)`, if there is one, may give a reason why the certificate does not hold."""

    def certify(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        """For each image, whether it is proven to get its label under every edit that fits the threat."""
