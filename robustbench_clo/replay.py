"""Runs stored edits through the model again, for `verify` and before records are reused."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.offers import certificates
from robustbench_clo.records import Record, edits_of
from robustbench_clo.referee import referee_for
from robustbench_clo.task import Batch, Task
from robustbench_clo.threats import parse_budgets, threat_of


@dataclass(frozen=True)
class Tolerance:
    logits: float
    """How far a replayed logit may lie from the stored one, as a share of the largest."""
    same_label: bool
    """Rounding may turn a near tie. That is no sign of a changed model, but it is no verified success either."""


TO_VERIFY, TO_REUSE = Tolerance(1e-3, same_label=True), Tolerance(2e-4, same_label=False)


def disagreements(
    task: Task, batch: Batch, records: Sequence[Record], jury_seeds: Sequence[int], tolerance: Tolerance
) -> Iterator[str]:
    """Where the model does not give one unit's stored scores or certificates."""
    referee = referee_for(task.original, batch.images, batch.labels, None, jury_seeds)
    rows = torch.arange(len(batch.labels))
    for stage in batched(records, len(rows), strict=False):
        try:
            with explained("An edit cannot be read"):
                (budget,) = parse_budgets(stage[0].budget)
                threat = threat_of(budget, task.framing.size)
                attacked = referee.judge(rows, edits_of(stage), threat)
        except CloBenchError as error:
            yield f"Images {stage[0].index} to {stage[-1].index}: {error}"
            continue
        claimed = any(record.certified for record in stage)
        proofs = certificates(task.certifier if claimed else None, task.original, referee, [threat])
        for row, record in enumerate(stage):
            if record.certified and not (proofs and proofs[threat][row]):
                yield f"Image {record.index}, budget {record.budget}: the model does not give the stored certificate."
            elif not _agree(record.clean_scores, referee.clean_logits[row], tolerance):
                yield f"Image {record.index}: the model's clean scores differ from the stored ones."
            elif not _agree(record.attacked_scores, attacked[row], tolerance):
                yield f"Image {record.index}, budget {record.budget}: the edit does not give the stored scores."


def _agree(stored: Any, replayed: Tensor, tolerance: Tolerance) -> bool:
    scores = replayed.numpy()
    if np.shape(stored) != scores.shape or (tolerance.same_label and stored.argmax() != scores.argmax()):
        return False
    return bool(np.abs(stored - scores).max() <= tolerance.logits * np.abs(scores).max())
