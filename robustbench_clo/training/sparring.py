"""What a defense's adversary gets in each training step: the network as it stands, to attack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_clo.arena import Arena
from robustbench_clo.edits import to_bytes
from robustbench_clo.engine import Engine
from robustbench_clo.models.modes import borrowed
from robustbench_clo.offers import for_search
from robustbench_clo.randomness import fresh_seed
from robustbench_clo.referee import Rehearsal
from robustbench_clo.threats import Threat


@dataclass(frozen=True)
class Sparring:
    _engine: Engine

    def forward(self, images: Tensor) -> Tensor:
        """Differentiable logits for images in [0, 1]."""
        return self._engine.forward(images)

    def arena(self, images: Tensor, labels: Tensor, threat: Threat, queries: int) -> Arena:
        """Its searches go on past their first success, since the worst edit teaches most."""
        judge = Rehearsal(self._engine, to_bytes(images), labels.cpu(), None, transfer=True)
        return Arena(judge, self._engine, threat, queries, torch.Generator().manual_seed(fresh_seed()))


@contextmanager
def sparring_with(engine: Engine) -> Iterator[Sparring]:
    """Inside, the model is frozen and in eval mode. Nothing outlasts the step, so a resumed run repeats it exactly."""
    with borrowed(engine.module, engine.device):
        yield Sparring(replace(engine, module=for_search(engine.module)))
