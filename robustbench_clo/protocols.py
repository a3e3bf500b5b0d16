"""What the harness asks of a plugin. A plugin is a class whose constructor takes its options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor, nn

    from robustbench_clo.arena import Arena
    from robustbench_clo.patch_training import PatchTraining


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

    def wrap(self, classifier: nn.Module) -> nn.Module:
        """The defended classifier, again from RGB images in [0, 1] to logits."""
