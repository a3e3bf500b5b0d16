"""Compares several attacks on the same images: their worst case, and whether scores did better than gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import starmap
from typing import Any

import numpy as np

from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.record import Record, RecordArrays
from robustbench_clo.records.scores import STILL_ARRIVING, Row, scores_beat_gradients, summarise
from robustbench_clo.records.store import Store

WORST_CASE = "worst-case"
COSTS = "queries", "passes", "seconds"
"""The fields of a row that the worst case sums over its attacks."""


def worst_records(manifests: Sequence[Manifest], store: Store) -> Iterator[Record]:
    """For each image and budget, the record of the attack with the best outcome. Ties go to the first attack."""
    choices = (at for _, choice in _strongest(manifests, store) for at in choice.flat)
    for at, *records in zip(choices, *map(store.records, manifests), strict=True):
        yield records[at]


def _strongest(manifests: Sequence[Manifest], store: Store) -> Iterator[tuple[Sequence[RecordArrays], Any]]:
    """For each unit, all attacks' arrays, and for each record the index of the attack with the best outcome."""
    target = _common_target(manifests)
    for units in zip(*map(store.arrays, manifests), strict=True):
        missed = [2 * each.robust + (each.attacked_scores.argmax(2) != each.targets(target)) for each in units]
        yield units, np.argmin(missed, 0)


def _chosen(units: Sequence[RecordArrays], choice: Any) -> RecordArrays:
    """One unit's arrays, in which each record comes from the attack that `choice` names."""
    where = choice, *np.indices(choice.shape)
    names = (each.name for each in fields(RecordArrays) if each.name != "positions")  # no score needs them
    return replace(units[0], **{name: np.stack([getattr(each, name) for each in units])[where] for name in names})


def worst_case(manifests: Sequence[Manifest], store: Store, rows: Sequence[Row]) -> list[Row]:
    """For each budget, the row in which an image is robust only if it withstands every attack."""
    together: dict[str, object] = {"attack": WORST_CASE, "target": _common_target(manifests), "score_stages": []}
    manifest = manifests[0].model_copy(update=together | {"searches": any(each.searches for each in manifests)})
    combined = []
    for row in summarise(manifest, starmap(_chosen, _strongest(manifests, store))):
        parts = [part for part in rows if part.budget == row.budget]
        costs: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in COSTS}
        converged = not row.n_robust or _has_converged(row, parts)
        combined.append(replace(row, attack_version=None, converged=converged, **costs))
    return combined


def _has_converged(worst: Row, parts: Sequence[Row]) -> bool:
    """Whether some search has converged, and the other attacks broke almost no image beyond those that it broke."""
    searches = [part for part in parts if part.setting == "adaptive"]
    tolerance = STILL_ARRIVING * worst.n_correct
    return not searches or any(part.converged and part.n_robust - worst.n_robust <= tolerance for part in searches)


def flag_beaten_gradients(manifests: Sequence[Manifest], tables: Sequence[Sequence[Row]]) -> list[Row]:
    """All attacks' rows, with a flag on those of a gradient attack that a score-based one clearly beat."""
    rivals = [table for manifest, table in zip(manifests, tables, strict=True) if manifest.gradients is False]
    rows = []
    for manifest, table in zip(manifests, tables, strict=True):
        for number, row in enumerate(table):
            lowest = min((rival[number].n_robust for rival in rivals), default=row.n_robust)
            beaten = manifest.gradients and scores_beat_gradients(manifest, row.n_robust - lowest, row.n_correct)
            rows.append(replace(row, flags=(*row.flags, "scores-beat-gradients")) if beaten else row)
    return rows


def _common_target(manifests: Sequence[Manifest]) -> int | str | None:
    targets = {manifest.target for manifest in manifests}
    return targets.pop() if len(targets) == 1 else None
