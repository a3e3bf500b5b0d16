"""The view of the network that a defense's adversary attacks in each step of adversarial training."""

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
    """The network with its current weights, frozen. A defense's adversary gets one in each training step."""

    _engine: Engine

    def forward(self, images: Tensor) -> Tensor:
        """Run the frozen network, keeping the gradients with respect to the images.

        Args:
            images: The images [n, 3, height, width], in [0, 1].

        Returns:
            The logits [n, classes].

        Example:
            >>> loss = torch.nn.functional.cross_entropy(view.forward(images.requires_grad_()), labels)
            >>> (gradient,) = torch.autograd.grad(loss, images)
        """
        return self._engine.forward(images)

    def arena(self, images: Tensor, labels: Tensor, threat: Threat, queries: int) -> Arena:
        """Make an arena in which an attack can search for edits against the frozen network.

        The search goes on after its first success, since training gains most from the worst edit.

        Args:
            images: The images [n, 3, height, width], in [0, 1].
            labels: The class of each image.
            threat: The pixels or the patch that the attack may change.
            queries: The number of passes allowed for each image.

        Returns:
            The arena. After the attack has run, its `best` holds each image's best edit.

        Example:
            >>> arena = view.arena(images, labels, threat, queries=20)
            >>> attack.run(arena)
            >>> edits = arena.best
        """
        search_verifier = TrialVote(self._engine, to_bytes(images), labels.cpu(), None, transfer=True)
        return Arena(search_verifier, self._engine, threat, queries, torch.Generator().manual_seed(fresh_seed()))


@contextmanager
def adversary_view(engine: Engine) -> Iterator[AdversaryView]:
    """Freeze the model in eval mode for one step.

    The view keeps no state, so a resumed run repeats the step exactly.
    """
    with frozen(engine.module, engine.device):
        yield AdversaryView(replace(engine, module=for_search(engine.module)))
