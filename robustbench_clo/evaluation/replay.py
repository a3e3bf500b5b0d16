"""Runs stored edits through the model again, for `verify` and before records are reused."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.regions import Region
from robustbench_clo.core.threats import Threat, parse_budgets, threat_of
from robustbench_clo.data.batch import Batch
from robustbench_clo.evaluation.task import Task
from robustbench_clo.records.record import Record, edits_of
from robustbench_clo.search.verifier import certificates, verifier_for
from robustbench_clo.slicing.reuse import reusing_passes


@dataclass(frozen=True)
class Tolerance:
    logits: float
    """How far a replayed logit may lie from the stored one, as a share of the largest logit."""
    same_label: bool
    """Whether the labels must agree too.

    A near tie that rounding flips is no sign of a changed model, but it is not a verified success either.
    """


TO_VERIFY, TO_REUSE = Tolerance(1e-3, same_label=True), Tolerance(2e-4, same_label=False)


def disagreements(
    task: Task,
    batch: Batch,
    records: Sequence[Record],
    vote_seeds: Sequence[int],
    region: Region | None,
    tolerance: Tolerance,
) -> Iterator[str]:
    """Yield a message for each of a unit's records whose scores or certificate the model does not reproduce."""
    claimed = _certified_threats(records, task, region)
    with reusing_passes(task.certifier):
        verifier = verifier_for(task.original, batch.images, batch.labels, None, vote_seeds)
        certified = certificates(task.certifier, task.original, verifier, claimed)
    rows = torch.arange(len(batch.labels))
    for of_budget in batched(records, len(rows), strict=False):
        try:
            with explained("An edit cannot be read"):
                (budget,) = parse_budgets(of_budget[0].budget)
                threat = threat_of(budget, task.framing.size, region)
                attacked = verifier.replay(rows, edits_of(of_budget), threat)
        except CloBenchError as error:
            yield f"Images {of_budget[0].index} to {of_budget[-1].index}: {error}"
            continue
        for row, record in enumerate(of_budget):
            if record.certified and not (threat in certified and certified[threat][row]):
                yield f"Image {record.index}, budget {record.budget}: the model does not give the stored certificate."
            elif not _agree(record.clean_scores, verifier.clean_logits[row], tolerance):
                yield f"Image {record.index}: the model's clean scores differ from the stored ones."
            elif not _agree(record.attacked_scores, attacked[row], tolerance):
                yield f"Image {record.index}, budget {record.budget}: the edit does not give the stored scores."


def _certified_threats(records: Sequence[Record], task: Task, region: Region | None) -> list[Threat]:
    """The threats against which any record claims a certificate. An unreadable budget is reported with its edits."""
    threats = []
    for text in dict.fromkeys(record.budget for record in records if record.certified):
        with suppress(CloBenchError):
            threats.append(threat_of(parse_budgets(text)[0], task.framing.size, region))
    return list(dict.fromkeys(threats))


def _agree(stored: Any, replayed: Tensor, tolerance: Tolerance) -> bool:
    scores = replayed.numpy()
    if np.shape(stored) != scores.shape or (tolerance.same_label and stored.argmax() != scores.argmax()):
        return False
    return bool(np.abs(stored - scores).max() <= tolerance.logits * np.abs(scores).max())
