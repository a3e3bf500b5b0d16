"""Chooses the partition, the scaling and the voting rule that certify the most for a model as it is."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import cached, digest_of, key_of
from robustbench_clo.core.logits import as_logits
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.threats import Threat, threats_of
from robustbench_clo.core.types import Progress, Size
from robustbench_clo.evaluation.opening import open_task
from robustbench_clo.evaluation.racing import race
from robustbench_clo.evaluation.spare_images import SpareImages, spare_images
from robustbench_clo.evaluation.task import Task
from robustbench_clo.models.defended import defend
from robustbench_clo.models.defense_hooks import voting_among
from robustbench_clo.models.identity import fixed_images, weights_digest
from robustbench_clo.models.modes import copy_if_possible, dry_run, in_eval_mode
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.models.wrappers import Restrict
from robustbench_clo.plugins.chains import Chain, listed, locate_defenses
from robustbench_clo.records.setup import Setup
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.slicing.candidates import AUTOMATIC, Cut, Scaling, cuts_for, masking_for
from robustbench_clo.slicing.rules import RULES, RuleName

VERSION = 2
"""Raise it when the choice changes, so that cached choices are not reused."""
SPARE = 1, 1.3, 1.75
"""A network that never saw slices loses accuracy fast as they shrink, so few more than the necessary are tried."""
REDUCED_FROM, REDUCED_SHARE, REDUCED_STEP = 128, 0.7, 32
"""An input with sides of at least 128 is also tried at about 0.7 of its size, in steps of 32."""
NO_SPARE_IMAGES = (
    "Every image is scored, so {} was chosen from the budget alone. To compare defenses on other images, give "
    "--limit or a data set with a train or validation split."
)
NO_PARTITION = "No partition can certify this budget on these images, so {} is attacked without a proof for it."


@dataclass(frozen=True)
class Choice:
    """The defenses that are worth trying for one undefended task.

    Attributes:
        task: The model without a defense, and the images that it is scored on.
        threats: The threats, from the weakest to the strongest.
        inner: The defenses between the chosen one and the network.
        masking: Whether a masking defense may be chosen in place of the volumizer.
    """

    task: Task
    threats: Sequence[Threat]
    inner: Sequence[Any] = ()
    masking: bool = False

    def best(self, spare: SpareImages | None, progress: Progress) -> str | None:
        """The spec that certifies the most of the spare images, or None if no defense fits the model and the budget."""
        workers, spec = current_workers(), None
        if workers.leads:
            with seeded(0, self.task.original.device):
                spec = self._raced(spare, progress) if spare else self._first()
        chosen: str | None = workers.gather(spec)[0]
        return chosen

    @property
    def _cuts(self) -> list[Cut]:
        return cuts_for(self.threats, self.task.framing.size, SPARE)

    @property
    def _masked(self) -> list[str]:
        return masking_for(self.threats, self.task.framing.network_pixels) if self.masking else []

    @property
    def _scalings(self) -> list[tuple[Size, Scaling]]:
        """The sizes to scale slices to, each with its method. A smaller size costs half as much."""
        own = self.task.framing.upscale or self.task.framing.size
        height, width = (REDUCED_STEP * round(side * REDUCED_SHARE / REDUCED_STEP) for side in own)
        at_own: list[tuple[Size, Scaling]] = [(own, "bilinear"), (own, "nearest"), (own, "both")]
        return [*at_own, ((height, width), "bilinear")] if min(own) >= REDUCED_FROM else at_own

    def _first(self) -> str | None:
        specs = [*self._masked, *(cut.spec(self._scalings[0][0], "plurality") for cut in self._cuts)]
        return next((spec for spec in specs if self._classifier(spec) is not None), None)

    def _raced(self, spare: SpareImages, progress: Progress) -> str | None:
        task = self.task
        every = product(self._cuts, self._scalings, RULES)
        specs = [cut.spec(size, rule, scaling) for cut, (size, scaling), rule in every] + self._masked
        model = weights_digest(task.undefended), digest_of(task.original.logits(fixed_images(task.framing.size)))
        images, inner = (digest_of(spare.images), digest_of(spare.labels)), Chain.load(self.inner).identity
        key = key_of("choice", VERSION, model, inner, images, specs, list(map(str, self.threats)), list(task.classes))

        def compute() -> Tensor:
            progress("Choosing the defense", 0)
            if not (entries := list(self._entries(spare))):
                return torch.tensor(-1)
            report, certifiers = partial(progress, "Choosing the defense"), [each for each, _ in entries]
            place, rule = race(certifiers, spare.images, spare.labels, self.threats, task.original.device, report)
            return torch.tensor(specs.index(entries[place][1][rule]))

        return [*specs, None][int(cached(key, compute))]

    def _entries(self, spare: SpareImages) -> Iterator[tuple[nn.Module, dict[RuleName, str]]]:
        """Each partition at the best scaling, and the masking defense, with their specs under each voting rule."""
        cuts, losses = self._cuts, {}
        for size, scaling in self._scalings if cuts else ():
            if (sliced := self._classifier(cuts[len(cuts) // 2].spec(size, "plurality", scaling))) is not None:
                losses[size, scaling] = _slice_loss(sliced, spare)
        size, scaling = min(losses, key=losses.__getitem__, default=self._scalings[0])
        for cut in cuts:
            if (sliced := self._classifier(cut.spec(size, "plurality", scaling))) is not None:
                yield sliced, {rule: cut.spec(size, rule, scaling) for rule in RULES}
        for spec in self._masked:
            if (classifier := self._classifier(spec)) is not None:
                yield classifier, dict.fromkeys(RULES, spec)

    def _classifier(self, spec: str) -> nn.Module | None:
        """The model behind this defense, or None if the network cannot take the defense's inputs."""
        task, framing, device = self.task, self.task.framing, self.task.original.device
        network = copy_if_possible(task.undefended) if self.inner else task.undefended  # a defense may change it
        with suppress(CloBenchError):
            classifier = defend(Chain.load([spec, *self.inner]), network, framing.size, framing.upscale).to(device)
            if len(task.classes) < task.vocabulary.outputs:
                classifier = voting_among(classifier, Restrict(task.classes, task.vocabulary.outputs).to(device))
            return in_eval_mode(classifier)
        return None


def _slice_loss(sliced: Any, spare: SpareImages) -> float:
    """The cross-entropy of one slice of each image, which compares scales at a small part of a vote's cost."""
    with dry_run(sliced) as device:
        chosen = torch.arange(len(spare.labels), device=device)[:, None] % len(sliced.partition)
        logits = sliced.parts(to_unit(spare.images).to(device).contiguous(), chosen)[:, 0].cpu()
    return float(F.cross_entropy(as_logits(logits), spare.labels))


def place_of_automatic(defense: Any) -> int | None:
    """The place of the volumizer without options among the defenses, if there is one."""
    return next((at for at, each in enumerate(listed(defense)) if isinstance(each, str) and each == AUTOMATIC), None)


def with_chosen_volumizer(
    setup: Setup,
    device: torch.device,
    model: ModelSpec,
    dataset: Any,
    defense: Any,
    budgets: Sequence[str],
    progress: Progress,
) -> tuple[Setup, Any]:
    """Return the setup and the defenses with options for a volumizer that has none, so that records name them."""
    if (place := place_of_automatic(defense)) is None:
        return setup, defense
    defenses = listed(defense)
    Chain.load(defenses)  # a misspelt one fails before the choice
    with open_task(setup.model_copy(update={"defense": None}), device, model, dataset, None) as task:
        spare = spare_images(task, setup, dataset)
        choice = Choice(task, threats_of(budgets, task.framing.size), defenses[place + 1 :])
        chosen = choice.best(spare, progress)
    defenses[place] = chosen or f"{AUTOMATIC}:grid=4"
    if (chosen is None or spare is None) and current_workers().leads:
        warnings.warn((NO_SPARE_IMAGES if chosen else NO_PARTITION).format(defenses[place]), stacklevel=2)
    return setup.model_copy(update={"defense": locate_defenses(defenses)}), defenses
