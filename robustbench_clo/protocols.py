"""What the harness asks of a plugin. A plugin is a class whose constructor takes its options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Protocol, runtime_checkable

lazy from torch import Tensor, nn

lazy from robustbench_clo.arena import Arena
lazy from robustbench_clo.patch_training import PatchTraining
lazy from robustbench_clo.threats import Threat

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is finished."""


@runtime_checkable
class Attack(Protocol):
    @property
    def version(self) -> int:
        """Raise it when results change, so that old records are not reused."""

    @property
    def searches(self) -> bool:
        """True: a success holds for every larger budget. False: one independent trial per image and budget."""

    def default_queries(self, pixels: int) -> int:
        """Passes per image and budget that suffice on images of this many pixels."""

    def run(self, arena: Arena) -> None:
        """Try edits in the arena, which keeps the best and has the referee judge them."""


@runtime_checkable
class Trainable(Protocol):
    """An attack that learns one patch for all images."""

    def train_patch(self, training: PatchTraining) -> Tensor:
        """An RGBA picture [4, side, side] in [0, 1]. It is stored as a PNG, and comes back as `arena.trained`."""


@dataclass(frozen=True)
class Traits:
    """The members that an attack may leave out."""

    threats: Sequence[str] = ("pixels",)
    gradients: bool | None = None
    """True if it relies on gradients, False if on scores alone."""
    score_stages: Sequence[str] = ()
    """The names of those stages of a cascade that use scores alone."""
    converges: bool = False
    """True if a lull in its successes shows that few are left. A weak search has lulls far from the truth."""
    target: int | str | None = None
    """A class that it aims at unasked."""
    effort: str | None = None
    """A level that the user has named. Its passes are not cut on the 20-photo sample."""

    @classmethod
    def of(cls, attack: Attack) -> Traits:
        default = cls(threats=("patch",)) if isinstance(attack, Trainable) else cls()
        return replace(
            default, **{trait.name: getattr(attack, trait.name) for trait in fields(cls) if hasattr(attack, trait.name)}
        )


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
        """From a `Sparring`, a batch in [0, 1] and its labels to the images to train on.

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
        """Scores with the output's argmax that change gradually. Attacks see these, and the referee does not."""


@runtime_checkable
class Certifies(Protocol):
    """A method `uncertified(images)`, if there is one, may give a reason why the certificate does not hold."""

    def certify(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        """For each image, whether it is proven to get its label under every edit that fits the threat."""
