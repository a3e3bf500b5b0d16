"""Adversarial training against pixels or a patch: a share of each batch is attacked before the network learns it."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.threats import Patch, Threat, parse_budgets, threats_of
from robustbench_clo.core.types import Size
from robustbench_clo.search.protocols import Attack, Trainable, Traits, load_attack
from robustbench_clo.training.adversary import AdversaryView

ATTACKS = {"pixels": "spgd", "patch": "patch"}


@dataclass(frozen=True)
class AdversarialTraining:
    budget: str = "16"
    """A short search finds only weak edits, so this should exceed the budget that the model is to withstand."""
    attack: str | None = None
    queries: Annotated[int, Field(ge=2, le=10_000)] = 8
    share: Annotated[float, Field(gt=0, le=1)] = 0.5

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module) -> nn.Module:
        return classifier

    def adversary(self, size: Size, classes: int) -> nn.Module:
        threat, *others = threats_of(parse_budgets(self.budget), size)
        if others:
            raise CloBenchError(f"adversarial takes one budget, not {self.budget}.")
        attack = load_attack(self.attack or ATTACKS[threat.kind])
        if isinstance(attack.instance, Trainable) or threat.kind not in Traits.of(attack.instance).threats:
            advice = f"Try {ATTACKS[threat.kind]}."
            raise CloBenchError(f"{attack.name} cannot attack a training batch at budget {threat}. {advice}")
        return Attacker(attack.instance, threat, self.queries, self.share)


class Attacker(nn.Module):
    def __init__(self, attack: Attack, threat: Threat, queries: int, share: float) -> None:
        super().__init__()
        self.attack, self.threat, self.queries, self.share = attack, threat, queries, share

    def forward(self, view: AdversaryView, images: Tensor, labels: Tensor) -> Tensor:
        rows = torch.randperm(len(images))[: max(1, round(self.share * len(images)))].to(images.device)
        arena, everyone = view.arena(images[rows], labels[rows], self.threat, self.queries), torch.arange(len(rows))
        if isinstance(patch := self.threat, Patch):
            # A short search barely moves the patch. Half start at random places, so that training covers them all.
            half = everyone[::2]
            contents = torch.rand(len(half), 3, patch.side, patch.side).round()
            arena.margins(half, patch.edits(patch.random_corners(len(half), arena.generator), contents))
        self.attack.run(arena)
        return images.index_copy(0, rows, arena.best.paint(images[rows], everyone))
