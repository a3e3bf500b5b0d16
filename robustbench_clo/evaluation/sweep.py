"""Runs one work unit: an attack on a batch of images, at each budget from the smallest to the largest."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, to_bytes
from robustbench_clo.core.errors import CloBenchError, NoGradients
from robustbench_clo.core.files import seed_of
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.regions import Region
from robustbench_clo.core.threats import Kind, Threat
from robustbench_clo.data.batch import Batch
from robustbench_clo.evaluation.targets import targets_by
from robustbench_clo.evaluation.task import Task
from robustbench_clo.records.record import Record
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.protocols import Attack, Traits, load_attack
from robustbench_clo.search.verifier import (
    TrialVote,
    UnmaskedVerifier,
    Verifier,
    certificates,
    verifier_for,
    vote_seeds,
)
from robustbench_clo.slicing.reuse import reusing_passes

SCORE_BASED: dict[Kind, str] = {"pixels": "npixel:gradients=false", "patch": "patch:gradients=false"}
"""The attacks that take over when an attack needs gradients and the model gives none."""


@dataclass(frozen=True)
class Sweep:
    """One attack with its budgets and settings."""

    attack: Attack
    threats: Sequence[Threat]
    queries: int
    seed: int
    target: int | str | None
    """A class, or a rule that chooses one for each image."""
    trained: Mapping[Threat, Tensor] = field(default_factory=dict)
    """The universal patch for each budget, if the attack trains one."""
    skip_certified: bool = False

    @property
    def shared_target(self) -> int | None:
        return None if isinstance(self.target, str) else self.target

    @property
    def region(self) -> Region | None:
        return self.threats[0].region

    def adapts(self, task: Task) -> bool:
        """Tell whether the attack is adaptive, which means that it searches on the classifier that is scored."""
        return self.attack.searches and task.source is None

    def vote_seeds(self, task: Task) -> list[int]:
        return vote_seeds(self.seed, task.view.flags)

    def run(self, batch: Batch, task: Task, tuned: Engine, report: Callable[[float], None]) -> list[Record]:
        """Return the batch's records, ordered by budget. `report` is called with the share of the work that is done."""
        started = time.perf_counter()
        with reusing_passes(task.certifier):
            seeds = self.vote_seeds(task)
            verifier = verifier_for(task.original, batch.images, batch.labels, self.shared_target, seeds)
            with seeded(seed_of(self.seed, batch.indices[0]), tuned.device):
                search_verifier = self._search_verifier(batch, task, verifier)
            certified = certificates(task.certifier, task.original, verifier, self.threats)
        if isinstance(self.target, str):
            targets = targets_by(self.target, batch, search_verifier.clean_logits, task.classes, self.seed)
            verifier.targets = search_verifier.targets = targets
        by_budget: list[list[Record]] = []

        def report_budget(share: float) -> None:
            report((len(by_budget) + share) / len(self.threats))

        arena, device = None, tuned.device if Traits.of(self.attack).on_device else "cpu"
        for threat in self.threats:
            # The seed does not depend on the model, so that two models face the same random edits.
            seed = seed_of(self.seed, batch.indices[0], threat.shape)
            generator, previous = torch.Generator(device).manual_seed(seed), arena if self.adapts(task) else None
            patch = self.trained.get(threat)
            arena = Arena(search_verifier, tuned, threat, self.queries, generator, previous, report_budget, patch)
            if self.skip_certified and certified:
                arena.counter.attacked &= ~certified[threat].to(device)
            with seeded(seed_of(seed), tuned.device), exact_fp32(tuned.device):  # also in backward passes
                self._attack(arena)
            # The edits are verified again, so that an attack cannot affect the records by changing its arena.
            scores = verifier.replay(torch.arange(len(batch.labels)), arena.best.to("cpu"), threat)
            now = time.perf_counter()
            inherited = [record.broken for record in by_budget[-1]] if previous else [False] * len(scores)
            same_scale = search_verifier is verifier
            by_budget.append(_records(batch, arena, verifier, scores, inherited, same_scale, now - started))
            started = now
        if self.adapts(task):
            self._share_successes(by_budget)
        if certified:
            by_budget = [with_certificates(by_budget[at], certified[threat]) for at, threat in enumerate(self.threats)]
        return [record for records in by_budget for record in records]

    def _search_verifier(self, batch: Batch, task: Task, verifier: Verifier) -> Verifier:
        """Return the verifier that the attack consults.

        It differs from the final one if the attacker sees other scores, or must not learn the final verdicts.
        """
        engine, transfer = task.attacked.engine, task.source is not None
        if transfer or engine.eot_samples > 1:
            return TrialVote(engine, batch.images, batch.labels, self.shared_target, transfer)
        if engine.module is task.original.module:
            return verifier
        return UnmaskedVerifier(engine, batch.images, verifier)

    def _attack(self, arena: Arena) -> None:
        try:
            if len(arena.open()):
                self.attack.run(arena)
        except NoGradients:
            with arena.stage("fallback", arena.queries):
                load_attack(SCORE_BASED[arena.threat.kind]).instance.run(arena)

    def _share_successes(self, by_budget: list[list[Record]]) -> None:
        """Count each success at every budget that its edit fits, including smaller ones than it was found at."""
        for row, records in enumerate(zip(*by_budget, strict=True)):
            successes = [(number, record) for number, record in enumerate(records) if record.broken]
            for number, threat in enumerate(self.threats):
                fitting = (each for each in successes if threat.fits(torch.tensor([each[1].positions])))
                if records[number].robust and (first := next(fitting, None)):
                    found_with, success = first
                    by_budget[number][row] = replace(
                        records[number],
                        attacked_scores=success.attacked_scores,
                        positions=success.positions,
                        colors=success.colors,
                        found_at=self.queries if found_with > number else 0,
                    )


def with_certificates(records: Sequence[Record], proven: Tensor) -> list[Record]:
    """Mark the records that are `proven`, and stop if the attack has refuted one."""
    for record, certified in zip(records, proven, strict=True):
        if certified and not record.robust:
            raise CloBenchError(
                f"Image {record.index} is certified at budget {record.budget}, yet it gets another label. "
                "The certificate is wrong, so the run stops. Please report this to the defense's authors."
            )
    return [replace(record, certified=certified) for record, certified in zip(records, proven.tolist(), strict=True)]


def _records(
    batch: Batch,
    arena: Arena,
    verifier: Verifier,
    scores: Tensor,
    inherited: Sequence[bool],
    same_scale: bool,
    seconds: float,
) -> list[Record]:
    """Build one budget's records. `inherited` marks the images that a smaller budget has already broken."""
    best, clean, counter = arena.best.to("cpu"), verifier.clean_logits, arena.counter
    passes, found_at, margins = arena.passes.cpu(), counter.found_at.cpu(), arena.best_margin.cpu()
    positions, colors = best.positions.numpy(), to_bytes(best.colors).numpy()
    broken = (clean.argmax(1) == batch.labels) & (scores.argmax(1) != batch.labels)
    shares = (passes + 1) / (passes + 1).sum()
    late_gains = counter.midway_margin.cpu() - margins
    # If only the final verification shows a success, it counts as found at the last pass.
    found_at = torch.where((found_at > 0) | torch.tensor(inherited), found_at, passes.clamp(min=1))
    if not same_scale:
        # The search saw logits, and the records may hold probabilities or votes.
        scale = verifier.margins(torch.arange(len(scores)), scores) / margins
        late_gains *= scale.nan_to_num(0, 0, 0).abs()
    return [
        Record(
            index=index,
            image=batch.names[row],
            label=int(batch.labels[row]),
            budget=str(arena.threat),
            clean_scores=clean[row].numpy(),
            attacked_scores=scores[row].numpy(),
            positions=positions[row][positions[row] != UNUSED].tolist(),
            colors=colors[row][positions[row] != UNUSED].ravel().tolist(),
            passes=int(passes[row]),
            found_at=int(found_at[row]) if broken[row] else None,
            late_gain=max(0.0, float(late_gains[row])),
            seconds=seconds * float(shares[row]),
            stage=counter.found_in[row] if broken[row] else "",
            target=None if verifier.targets is None else int(verifier.targets[row]),
        )
        for row, index in enumerate(batch.indices)
    ]
