"""Turns records into the rows of a table."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from robustbench_clo.checks import at_chance
from robustbench_clo.intervals import Interval, wilson
from robustbench_clo.records import Manifest, Record
from robustbench_clo.threats import Kind, Patch, threat_of

STILL_ARRIVING = 0.01
"""A search has not converged if more than this share of the correct images broke late, or were about to."""
SUSPECT_SHARE, SUSPECT_COUNT = 0.05, 3
"""Scores beat gradients if they break this many more of the correct images."""


@dataclass(frozen=True)
class Row:
    """One attack at one budget. Shares are fractions, with 95% Wilson intervals."""

    model: str
    defense: str | None
    dataset: str
    attack: str
    budget: int | str
    """A number of pixels, or a patch as `5%` or `5x5`."""
    n: int
    n_correct: int
    n_robust: int
    clean_acc: float
    clean_acc_ci: Interval
    attack_acc: float
    attack_acc_ci: Interval
    delta: float
    delta_ci: Interval
    beta: float | None
    beta_ci: Interval | None
    certified_acc: float | None
    certified_acc_ci: Interval | None
    target: int | None
    target_success: float | None
    target_success_ci: Interval | None
    restricted_classes: bool
    queries: int
    converged: bool
    passes: int
    seconds: float
    threat: Kind
    side: int | None
    attack_version: str | None
    setting: Literal["adaptive", "non-adaptive"]
    source: str | None
    flags: tuple[str, ...]
    patch_file: str | None = None


def summarise(manifest: Manifest, records: Iterable[Record]) -> list[Row]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    seconds: dict[str, float] = defaultdict(float)
    for record in records:
        aimed = manifest.target not in (None, record.label)
        seconds[record.budget] += record.seconds
        counts[record.budget].update(
            n=1,
            correct=int(record.clean_correct),
            robust=int(record.robust),
            arriving=int(_arriving(record, manifest.queries)),
            # Before a tenth of the default effort, a lull means nothing. The target's own images are not attacked.
            hardly_tried=int(
                _in_doubt(record) and record.label != manifest.target and 10 * record.passes < manifest.default_queries
            ),
            provable=int(record.certified is not None),
            certified=int(bool(record.certified)),
            aimed=int(aimed),
            hit=int(aimed and record.attacked_scores.argmax() == manifest.target),
            passes=record.passes,
            by_scores=int(record.stage in manifest.score_stages),
        )
    return [_row(manifest, budget, counts[budget], seconds[budget]) for budget in manifest.budgets]


def scores_beat_gradients(manifest: Manifest, by_scores_only: int, correct: int) -> bool:
    followed_gradients = manifest.searches and "no-gradients" not in manifest.flags
    return followed_gradients and by_scores_only >= max(SUSPECT_COUNT, SUSPECT_SHARE * correct)


def _in_doubt(record: Record) -> bool:
    return record.robust and not record.certified


def _arriving(record: Record, queries: int) -> bool:
    """Whether the image broke in the second half of the effort, or is on course to break.

    The second half is one doubling of the effort, and ten times the effort is about three more.
    """
    if record.found_at is not None:
        return 2 * record.found_at > queries
    if not _in_doubt(record):
        return False
    runner_up, top = np.partition(record.attacked_scores, -2)[-2:]
    return bool(top - runner_up < 3 * record.late_gain)


def _row(manifest: Manifest, budget: str, count: Counter[str], seconds: float) -> Row:
    n, correct, robust, aimed = count["n"], count["correct"], count["robust"], count["aimed"]
    fair_try = not count["hardly_tried"] and "labels-only" not in manifest.flags
    threat = threat_of(budget, manifest.framing.size)
    found = {
        "scores-beat-gradients": scores_beat_gradients(manifest, count["by_scores"], correct),
        "chance": at_chance(correct, n, manifest.chance),
    }
    attack = manifest.identity.get("attack")
    return Row(
        model=manifest.model,
        defense=" + ".join(filter(None, (manifest.defense, manifest.trained_with))) or None,
        dataset=manifest.dataset,
        attack=manifest.attack,
        budget=budget if isinstance(threat, Patch) else threat.count,
        n=n,
        n_correct=correct,
        n_robust=robust,
        clean_acc=correct / n,
        clean_acc_ci=wilson(correct, n),
        attack_acc=robust / n,
        attack_acc_ci=wilson(robust, n),
        delta=(correct - robust) / n,
        delta_ci=wilson(correct - robust, n),
        beta=robust / correct if correct else None,
        beta_ci=wilson(robust, correct) if correct else None,
        certified_acc=count["certified"] / n if count["provable"] else None,
        certified_acc_ci=wilson(count["certified"], n) if count["provable"] else None,
        target=manifest.target,
        target_success=count["hit"] / aimed if aimed else None,
        target_success_ci=wilson(count["hit"], aimed) if aimed else None,
        restricted_classes=manifest.recipe.restrict_classes,
        queries=manifest.queries,
        converged=not manifest.searches or not robust or (fair_try and count["arriving"] <= STILL_ARRIVING * correct),
        passes=count["passes"],
        seconds=seconds,
        threat=threat.kind,
        side=threat.side if isinstance(threat, Patch) else None,
        attack_version=str(attack["version"]) if isinstance(attack, dict) else None,
        setting="adaptive" if manifest.searches else "non-adaptive",
        source=manifest.source,
        flags=(*manifest.flags, *(flag for flag in found if found[flag])),
    )
