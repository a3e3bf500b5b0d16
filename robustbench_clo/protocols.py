"""What the harness asks of a plugin. A plugin is a class whose constructor takes its options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import nn

    from robustbench_clo.arena import Arena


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
class Defense(Protocol):
    @property
    def version(self) -> int:
        """Raise it when results change, so that old records are not reused."""

    def wrap(self, classifier: nn.Module) -> nn.Module:
        """The defended classifier, again from RGB images in [0, 1] to logits."""
