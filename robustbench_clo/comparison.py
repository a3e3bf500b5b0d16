"""Several attacks on the same images: their worst case, and what their difference gives away."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from robustbench_clo.records import Manifest, Outcomes, Record, to_table
from robustbench_clo.scores import STILL_ARRIVING, Row, scores_beat_gradients, summarise

WORST_CASE = "worst-case"


def worst_records(manifests: Sequence[Manifest], records: Sequence[Iterable[Record]]) -> Iterator[Record]:
    """For each image and budget, the record of the first attack that did most."""
    target = _common_target(manifests)
    for group in zip(*records, strict=True):
        yield min(group, key=lambda record: (record.robust, int(record.attacked_scores.argmax()) != target))


def worst_case(manifests: Sequence[Manifest], records: Sequence[Iterable[Record]], rows: Sequence[Row]) -> list[Row]:
    """For each budget, the row in which an image is robust only if it withstands every attack."""
    together: dict[str, object] = {
        "attack": WORST_CASE,
        "target": _common_target(manifests),
        "score_stages": [],
        "identity": {},
    }
    together["searches"] = any(manifest.searches for manifest in manifests)
    combined = []
    worst, budgets = worst_records(manifests, records), len(manifests[0].budgets)
    tables = (to_table(list(islice(worst, budgets * len(unit.indices)))) for unit in manifests[0].units)
    for row in summarise(manifests[0].model_copy(update=together), (Outcomes.of(each, budgets) for each in tables)):
        parts = [part for part in rows if part.budget == row.budget]
        combined.append(
            replace(
                row,
                queries=sum(part.queries for part in parts),
                passes=sum(part.passes for part in parts),
                seconds=sum(part.seconds for part in parts),
                converged=not row.n_robust or _has_converged(row, parts),
            )
        )
    return combined


def _has_converged(worst: Row, parts: Sequence[Row]) -> bool:
    """A search has converged, and the other attacks found next to nothing beyond it."""
    searches = [part for part in parts if part.setting == "adaptive"]
    margin = STILL_ARRIVING * worst.n_correct
    return not searches or any(part.converged and part.n_robust - worst.n_robust <= margin for part in searches)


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


def _common_target(manifests: Sequence[Manifest]) -> int | None:
    targets = {manifest.target for manifest in manifests}
    return targets.pop() if len(targets) == 1 else None
