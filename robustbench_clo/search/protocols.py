"""The interface of an attack plugin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from robustbench_clo.core.threats import Patch
from robustbench_clo.plugins.registry import Plugin, load_plugin
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.arena import Arena


@runtime_checkable
class Attack(Protocol):
    """What an attack plugin must have. It is a class whose constructor takes the attack's options.

    It need not inherit from this protocol. docs/plugins.md lists the members that it may add.

    Example:
        >>> import torch
        >>> from robustbench_clo import Edits
        >>> class WhiteDots:
        ...     version, searches = 1, True
        ...
        ...     def default_queries(self, pixels):
        ...         return 1000
        ...
        ...     def run(self, arena):
        ...         while len(rows := arena.open()):
        ...             shape = len(rows), arena.threat.count
        ...             positions = torch.randint(arena.pixels, shape, generator=arena.generator)
        ...             arena.margins(rows, Edits(positions, torch.ones(*shape, 3)))
        >>> isinstance(WhiteDots(), Attack)
        True
    """

    @property
    def version(self) -> int:
        """A number to raise whenever the attack's results change, so that stored records are not reused."""

    @property
    def searches(self) -> bool:
        """True if a success also holds for larger budgets, and False for one independent trial per budget."""

    def default_queries(self, pixels: int) -> int:
        """Choose the effort for a user who gives no `queries`.

        Args:
            pixels: The number of pixels in an image.

        Returns:
            The passes for each image and budget.
        """

    def run(self, arena: Arena) -> None:
        """Attack one batch of images at one budget.

        Args:
            arena: Where to try edits. It keeps the best ones and has the verifier judge them, so nothing is returned.
        """


@runtime_checkable
class Trainable(Protocol):
    """An attack that learns one patch for all images."""

    def train_patch(self, training: PatchTraining) -> Tensor:
        """Train the universal patch for one budget.

        Args:
            training: The training images, the patch's size and the classifier.

        Returns:
            An RGBA picture [4, side, side] in [0, 1]. It is stored as a PNG, and comes back as `arena.trained`.
        """


@dataclass(frozen=True)
class Traits:
    """The optional members of an attack, with their defaults."""

    threats: Sequence[str] = ("pixels",)
    gradients: bool | None = None
    """True if the attack relies on gradients, and False if it uses scores alone."""
    score_stages: Sequence[str] = ()
    """The names of those stages of a cascade that use scores alone."""
    converges: bool = False
    """True if, once its successes stop, few are left for any attack. A weak search stalls long before that."""
    target: int | str | None = None
    """The class that it aims at if the user names no target."""
    effort: str | None = None
    """The effort level, if the user named one. The attack's passes are then not reduced on the 20-photo sample."""
    on_device: bool = False
    """True if it works with tensors on the model's device. Otherwise the arena keeps them on the CPU."""

    @classmethod
    def of(cls, attack: Attack) -> Traits:
        default = cls(threats=("patch",)) if isinstance(attack, Trainable) else cls()
        return cls(**{name: getattr(attack, name, value) for name, value in vars(default).items()})


@dataclass(frozen=True)
class PatchTraining:
    """What an attack's `train_patch` gets to train a universal patch.

    Attributes:
        images: Training images, as uint8 [n, 3, height, width] on the CPU. None of them is scored.
        patch: The threat, with the patch's `side`, `random_corners` and `edits`.
        target: The class to aim at, or None.
        generator: The source of randomness.
        report: A function to call with the fraction of the training that is done.

    Example:
        >>> import torch
        >>> def train_patch(training: PatchTraining) -> torch.Tensor:
        ...     side = training.patch.side
        ...     colors = torch.rand(3, side, side, generator=training.generator)
        ...     return torch.cat([colors, torch.ones(1, side, side)])
    """

    images: Tensor
    patch: Patch
    target: int | None
    generator: torch.Generator
    report: Callable[[float], None]
    _engine: Engine

    @property
    def batch_size(self) -> int:
        """The most images that one call of `forward` should get."""
        return self._engine.batch_size

    def forward(self, images: Tensor) -> Tensor:
        """Run the classifier on one batch.

        Args:
            images: Images [n, 3, height, width] in [0, 1].

        Returns:
            Differentiable logits [n, classes], on the CPU.
        """
        return self._engine.averaged(images).cpu()


def load_attack(spec: str | Attack) -> Plugin[Attack]:
    return load_plugin("attack", spec, Attack)
