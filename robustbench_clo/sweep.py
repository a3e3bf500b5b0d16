"""One work unit: an attack on a batch of images, through the budgets from small to large."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_clo.arena import Arena
from robustbench_clo.edits import UNUSED, to_bytes
from robustbench_clo.engine import Engine
from robustbench_clo.protocols import Attack
from robustbench_clo.records import Record
from robustbench_clo.referee import Referee
from robustbench_clo.store import key_of
from robustbench_clo.task import Batch
from robustbench_clo.threats import Pixels


@dataclass(frozen=True)
class Sweep:
    attack: Attack
    threats: Sequence[Pixels]
    queries: int
    seed: int
    target: int | None

    def run(self, batch: Batch, original: Engine, tuned: Engine, report: Callable[[float], None]) -> list[Record]:
        """The batch's records, budget by budget. `report` hears the share of the work that is done."""
        started = time.perf_counter()
        referee = Referee(original, batch.images, batch.labels, self.target)
        stages: list[list[Record]] = []

        def on_passes(arena: Arena) -> None:
            left = float(arena.remaining().sum()) / (self.queries * len(batch.labels))
            report((len(stages) + 1 - left) / len(self.threats))

        arena = None
        for threat in self.threats:
            # Not seeded by the model, so that two models meet the same random edits.
            seed = int(key_of(self.seed, batch.indices[0], str(threat))[:15], 16)
            previous = arena if self.attack.searches else None
            arena = Arena(
                referee, tuned, threat, self.queries, torch.Generator().manual_seed(seed), previous, on_passes
            )
            if len(arena.open()):
                self.attack.run(arena)
            # Judged afresh, so that nothing an attack did to its arena can reach the records.
            scores = referee.judge(torch.arange(len(batch.labels)), arena.best, threat)
            now = time.perf_counter()
            stages.append(_records(batch, threat, arena, referee.clean_logits, scores, now - started))
            started = now
        if self.attack.searches:
            self._share_small_edits(stages)
        return [record for stage in stages for record in stage]

    def _share_small_edits(self, stages: list[list[Record]]) -> None:
        """A success that used fewer pixels than its budget also counts for the smaller budgets that it fits."""
        for threat, stage in zip(self.threats, stages, strict=True):
            for row, (record, last) in enumerate(zip(stage, stages[-1], strict=True)):
                if record.robust and last.broken and threat.fits(torch.tensor([last.positions])):
                    stage[row] = replace(
                        record,
                        attacked_scores=last.attacked_scores,
                        positions=last.positions,
                        colors=last.colors,
                        found_at=self.queries,
                    )


def _records(batch: Batch, threat: Pixels, arena: Arena, clean: Tensor, scores: Tensor, seconds: float) -> list[Record]:
    positions, colors = arena.best.positions.numpy(), to_bytes(arena.best.colors).numpy()
    broken = (clean.argmax(1) == batch.labels) & (scores.argmax(1) != batch.labels)
    shares = (arena.passes + 1) / (arena.passes + 1).sum()
    return [
        Record(
            index=index,
            image=batch.names[row],
            label=int(batch.labels[row]),
            budget=str(threat),
            clean_scores=clean[row].numpy(),
            attacked_scores=scores[row].numpy(),
            positions=positions[row][positions[row] != UNUSED].tolist(),
            colors=colors[row][positions[row] != UNUSED].ravel().tolist(),
            passes=int(arena.passes[row]),
            found_at=int(arena.found_at[row]) if broken[row] else None,
            late_gain=max(0.0, float(arena.midway_margin[row] - arena.best_margin[row])),
            seconds=seconds * float(shares[row]),
        )
        for row, index in enumerate(batch.indices)
    ]
