"""One work unit: an attack on a batch of images, through the budgets from small to large."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robustbench_clo.arena import Arena
from robustbench_clo.edits import UNUSED, to_bytes
from robustbench_clo.engine import Engine, exact_fp32
from robustbench_clo.errors import CloBenchError, NoGradients
from robustbench_clo.files import seed_of
from robustbench_clo.offers import certificates
from robustbench_clo.protocols import Attack
from robustbench_clo.randomness import seeded
from robustbench_clo.records import Record
from robustbench_clo.referee import Interpreter, Referee, Rehearsal, referee_for
from robustbench_clo.registry import load_attack
from robustbench_clo.task import Batch, Task
from robustbench_clo.threats import Kind, Threat

SCORE_BASED: dict[Kind, str] = {"pixels": "npixel:gradients=false", "patch": "patch:gradients=false"}
"""These take over from an attack that needs gradients which the model does not give."""
JURY_SIZE = 25


def jury_seeds(seed: int, flags: Sequence[str]) -> list[int]:
    return [seed_of("jury", seed, draw) for draw in range(JURY_SIZE)] if "random" in flags else []


@dataclass(frozen=True)
class Sweep:
    attack: Attack
    threats: Sequence[Threat]
    queries: int
    seed: int
    target: int | None
    trained: Mapping[Threat, Tensor] = field(default_factory=dict)
    skip_certified: bool = False

    def adapts(self, task: Task) -> bool:
        """Whether the attack searches on the very classifier that is scored."""
        return self.attack.searches and task.surrogate is None

    def jury_seeds(self, task: Task) -> list[int]:
        return jury_seeds(self.seed, task.view.flags)

    def run(self, batch: Batch, task: Task, tuned: Engine, report: Callable[[float], None]) -> list[Record]:
        """The batch's records, budget by budget. `report` hears the share of the work that is done."""
        started = time.perf_counter()
        referee = referee_for(task.original, batch.images, batch.labels, self.target, self.jury_seeds(task))
        with seeded(seed_of(self.seed, batch.indices[0]), tuned.device):
            judge = self._judge_of_the_search(batch, task, referee)
        stages: list[list[Record]] = []

        def on_passes(arena: Arena) -> None:
            report((len(stages) + arena.share_done) / len(self.threats))

        arena, proofs = None, certificates(task.certifier, task.original, referee, self.threats)
        for threat in self.threats:
            # Not seeded by the model, so that two models meet the same random edits.
            seed = seed_of(self.seed, batch.indices[0], threat.shape)
            generator, previous = torch.Generator().manual_seed(seed), arena if self.adapts(task) else None
            arena = Arena(judge, tuned, threat, self.queries, generator, previous, on_passes, self.trained.get(threat))
            if self.skip_certified and proofs:
                arena.leave_out(proofs[threat])
            with seeded(seed_of(seed), tuned.device), exact_fp32(tuned.device):  # also in backward passes
                self._attack(arena)
            # Judged afresh, so that nothing an attack did to its arena can reach the records.
            scores = referee.judge(torch.arange(len(batch.labels)), arena.best, threat)
            now = time.perf_counter()
            inherited = [record.broken for record in stages[-1]] if previous else [False] * len(scores)
            stages.append(_records(batch, arena, referee, scores, inherited, judge is referee, now - started))
            started = now
        if self.adapts(task):
            self._share_successes(stages)
        if proofs:
            stages = [_with_proofs(stage, proofs[threat]) for stage, threat in zip(stages, self.threats, strict=True)]
        return [record for stage in stages for record in stage]

    def _judge_of_the_search(self, batch: Batch, task: Task, referee: Referee) -> Referee:
        """The referee itself, unless the attacker sees other scores or must not learn its verdicts."""
        engine, transfer = task.attacked.engine, task.surrogate is not None
        if transfer or engine.draws > 1:
            return Rehearsal(engine, batch.images, batch.labels, self.target, transfer)
        if engine.module is task.original.module:
            return referee
        return Interpreter(engine, batch.images, referee)

    def _attack(self, arena: Arena) -> None:
        try:
            if len(arena.open()):
                self.attack.run(arena)
        except NoGradients:
            with arena.stage("fallback", arena.queries):
                load_attack(SCORE_BASED[arena.threat.kind]).instance.run(arena)

    def _share_successes(self, stages: list[list[Record]]) -> None:
        """A success counts for every budget that its edit fits, also one smaller than that which found it."""
        for row, records in enumerate(zip(*stages, strict=True)):
            successes = [(number, record) for number, record in enumerate(records) if record.broken]
            for number, threat in enumerate(self.threats):
                fitting = (each for each in successes if threat.fits(torch.tensor([each[1].positions])))
                if records[number].robust and (first := next(fitting, None)):
                    found_with, success = first
                    stages[number][row] = replace(
                        records[number],
                        attacked_scores=success.attacked_scores,
                        positions=success.positions,
                        colors=success.colors,
                        found_at=self.queries if found_with > number else 0,
                    )


def _with_proofs(records: Sequence[Record], proven: Tensor) -> list[Record]:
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
    referee: Referee,
    scores: Tensor,
    inherited: Sequence[bool],
    same_scale: bool,
    seconds: float,
) -> list[Record]:
    best, clean = arena.best, referee.clean_logits
    positions, colors = best.positions.numpy(), to_bytes(best.colors).numpy()
    broken = (clean.argmax(1) == batch.labels) & (scores.argmax(1) != batch.labels)
    shares = (arena.passes + 1) / (arena.passes + 1).sum()
    late_gains = arena.midway_margin - arena.best_margin
    # An image may fall only to the referee, after the last pass.
    found_at = torch.where((arena.found_at > 0) | torch.tensor(inherited), arena.found_at, arena.passes.clamp(min=1))
    if not same_scale:
        # The search saw logits, and the records may hold probabilities or votes.
        late_gains *= (referee.margins(torch.arange(len(scores)), scores) / arena.best_margin).nan_to_num(0, 0, 0).abs()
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
            passes=int(arena.passes[row]),
            found_at=int(found_at[row]) if broken[row] else None,
            late_gain=max(0.0, float(late_gains[row])),
            seconds=seconds * float(shares[row]),
            stage=arena.found_in[row] if broken[row] else "",
        )
        for row, index in enumerate(batch.indices)
    ]
