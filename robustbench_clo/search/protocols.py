"""What an attack plugin must offer. It is a class whose constructor takes the attack's options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from robustbench_clo.core.threats import Patch
from robustbench_clo.plugins.registry import Plugin, load_plugin
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.arena import Arena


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
        """Try edits in the arena, which keeps the best and has the verifier judge them."""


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


@dataclass(frozen=True)
class PatchTraining:
    images: Tensor
    """uint8 [n, 3, height, width], on the CPU."""
    patch: Patch
    target: int | None
    generator: torch.Generator
    report: Callable[[float], None]
    """Hears the share of the training that is done."""
    _engine: Engine

    @property
    def batch_size(self) -> int:
        return self._engine.batch_size

    def forward(self, images: Tensor) -> Tensor:
        """Differentiable logits for one batch of images in [0, 1], on the CPU."""
        return self._engine.averaged(images).cpu()


def load_attack(spec: str | Attack) -> Plugin[Attack]:
    return load_plugin("attack", spec, Attack)
