"""What a defense's adversary gets in each training step: the network as it stands, to attack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_clo.core.edits import to_bytes
from robustbench_clo.core.randomness import fresh_seed
from robustbench_clo.core.threats import Threat
from robustbench_clo.models.defense_hooks import for_search
from robustbench_clo.models.modes import frozen
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.verifier import TrialVote


@dataclass(frozen=True)
class AdversaryView:
    _engine: Engine

    def forward(self, images: Tensor) -> Tensor:
        """Differentiable logits for images in [0, 1]."""
        return self._engine.forward(images)

    def arena(self, images: Tensor, labels: Tensor, threat: Threat, queries: int) -> Arena:
        """Its searches go on past their first success, since the worst edit teaches most."""
        search_verifier = TrialVote(self._engine, to_bytes(images), labels.cpu(), None, transfer=True)
        return Arena(search_verifier, self._engine, threat, queries, torch.Generator().manual_seed(fresh_seed()))


@contextmanager
def adversary_view(engine: Engine) -> Iterator[AdversaryView]:
    """Inside, the model is frozen and in eval mode. Nothing outlasts the step, so a resumed run repeats it exactly."""
    with frozen(engine.module, engine.device):
        yield AdversaryView(replace(engine, module=for_search(engine.module)))
