"""Turns records into the rows of a table."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

import numpy as np

from robustbench_clo.core.intervals import Interval, wilson
from robustbench_clo.core.threats import Kind, Patch, threat_of
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.record import RecordArrays
from robustbench_clo.search.checks import at_chance

STILL_ARRIVING = 0.01
"""A search has not converged if more than this share of the correct images broke late, or were about to break."""
NEARLY_BROKEN, NARROW_MARGIN = 0.02, 0.1
"""Nor has it if more than this share of all images hold with so little of their clean margin."""
SUSPECT_SHARE, SUSPECT_COUNT = 0.05, 3
"""Score-based attacks beat gradients if they break this share more of the correct images, and at least this count."""


@dataclass(frozen=True)
class Row:
    """The results of one attack at one budget. Rates are fractions, and `_ci` fields are 95% Wilson intervals."""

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
    success_rate: float | None
    """The share of the correct images that the attack broke, which is 1 − β."""
    success_rate_ci: Interval | None
    median_pixels: float | None
    """The median size of the edit that broke a correct image. None unless more than half of them broke."""
    region: float | None
    """The share of the image that may change, if a mask limits it."""
    target: int | str | None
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


def summarise(manifest: Manifest, units: Iterable[RecordArrays]) -> list[Row]:
    """One row for each budget, from the records of all units."""
    totals: dict[str, Any] = defaultdict(int)
    sizes = [Counter[float]() for _ in manifest.budgets]
    for unit in units:
        for name, values in _to_count(manifest, unit).items():
            totals[name] += values.sum(1)
        for counted, needed, correct in zip(
            sizes, np.where(unit.robust, np.inf, unit.pixels), unit.clean_correct, strict=True
        ):
            counted.update(needed[correct].tolist())
    return [
        _row(manifest, budget, {name: values[at].item() for name, values in totals.items()}, sizes[at])
        for at, budget in enumerate(manifest.budgets)
    ]


def _to_count(manifest: Manifest, unit: RecordArrays) -> dict[str, Any]:
    """The arrays [budgets, images] whose sums over the images make up a row."""
    target = unit.targets(manifest.target)
    certified, attacked = unit.certified.astype(bool), unit.label != target
    undecided, margins = unit.robust & ~certified, _lead(unit.attacked_scores)
    # A misclassified image's runner-up is the class that it already has.
    aimed = unit.clean_correct if isinstance(manifest.target, str) else attacked & (manifest.target is not None)
    return {
        "n": np.ones_like(unit.label),
        "correct": unit.clean_correct,
        "robust": unit.robust,
        "arriving": _arriving(unit, undecided, margins, manifest.queries),
        # A search can stall just short of success, where another start then succeeds.
        "nearly_broken": undecided & (margins < NARROW_MARGIN * _lead(unit.clean_scores)),
        # With less than a tenth of the default passes, a lack of late successes does not show convergence.
        "hardly_tried": undecided & attacked & (10 * unit.passes < manifest.default_queries),
        "has_certificate": ~np.isin(unit.certified, np.array([None])),
        "certified": certified,
        "aimed": aimed,
        "hit": aimed & (unit.attacked_scores.argmax(2) == target),
        "passes": unit.passes,
        "seconds": unit.seconds,
        "by_scores": np.isin(unit.stage, manifest.score_stages),
    }


def scores_beat_gradients(manifest: Manifest, by_scores_only: int, correct: int) -> bool:
    """Whether score-based attacks broke so many more images than gradients did that masking is likely."""
    followed_gradients = manifest.searches and "no-gradients" not in manifest.flags
    return followed_gradients and by_scores_only >= max(SUSPECT_COUNT, SUSPECT_SHARE * correct)


def _arriving(unit: RecordArrays, undecided: Any, margins: Any, queries: int) -> Any:
    """Which images broke in the second half of the allowed passes, or would probably break with ten times as many.

    The second half is one doubling of the passes, and ten times as many is about three more doublings.
    """
    on_course = undecided & (margins < 3 * unit.late_gain)
    return np.where(np.isnan(unit.found_at), on_course, 2 * unit.found_at > queries)


def _lead(scores: Any) -> Any:
    """The top score less the second, which is the margin of an image that is classified correctly."""
    return np.diff(np.partition(scores, -2)[..., -2:])[..., 0]


def _converges(manifest: Manifest) -> bool:
    """The attack's trait `converges`. Manifests from before 0.7.0 lack it, so the attack's name decides for them."""
    if manifest.converges is None:
        return manifest.attack.partition(":")[0] in ("npixel", "patch", "standard")
    return manifest.converges


def robust_shares(n: int, correct: int, robust: int) -> dict[str, Any]:
    """The fields of a row that follow from its number of robust images."""
    return {
        "n_robust": robust,
        "attack_acc": robust / n,
        "attack_acc_ci": wilson(robust, n),
        "delta": (correct - robust) / n,
        "delta_ci": wilson(correct - robust, n),
        "beta": robust / correct if correct else None,
        "beta_ci": wilson(robust, correct) if correct else None,
        "success_rate": (correct - robust) / correct if correct else None,
        "success_rate_ci": wilson(correct - robust, correct) if correct else None,
    }


def _row(manifest: Manifest, budget: str, count: dict[str, Any], sizes: Counter[float]) -> Row:
    """`sizes` counts the pixels of each correct image's successful edit, as infinity if it has none."""
    n, correct, robust, aimed = count["n"], count["correct"], count["robust"], count["aimed"]
    can_converge = _converges(manifest) and not count["hardly_tried"] and "labels-only" not in manifest.flags
    few_left = count["arriving"] <= STILL_ARRIVING * correct and count["nearly_broken"] <= NEARLY_BROKEN * n
    settled = robust == count["certified"] or (can_converge and few_left)
    threat = threat_of(budget, manifest.framing.size)
    beaten = ["scores-beat-gradients"] if scores_beat_gradients(manifest, count["by_scores"], correct) else []
    guessing = ["chance"] if at_chance(correct, n, manifest.chance) else []
    return Row(
        model=manifest.model,
        defense=" + ".join(filter(None, (manifest.defense, manifest.trained_with))) or None,
        dataset=manifest.dataset,
        attack=manifest.attack,
        budget=budget if isinstance(threat, Patch) else threat.count,
        n=n,
        n_correct=correct,
        clean_acc=correct / n,
        clean_acc_ci=wilson(correct, n),
        **robust_shares(n, correct, robust),
        certified_acc=count["certified"] / n if count["has_certificate"] else None,
        certified_acc_ci=wilson(count["certified"], n) if count["has_certificate"] else None,
        median_pixels=median(sizes.elements()) if 2 * robust < correct else None,
        region=region.share if (region := manifest.region) else None,
        target=manifest.target,
        target_success=count["hit"] / aimed if aimed else None,
        target_success_ci=wilson(count["hit"], aimed) if aimed else None,
        restricted_classes=manifest.setup.restrict_classes,
        queries=manifest.queries,
        converged=not manifest.searches or settled,
        passes=count["passes"],
        seconds=count["seconds"],
        threat=threat.kind,
        side=threat.side if isinstance(threat, Patch) else None,
        attack_version=manifest.identity.attack.version,
        setting="adaptive" if manifest.searches else "non-adaptive",
        source=manifest.source,
        flags=(*manifest.flags, *beaten, *guessing),
    )
