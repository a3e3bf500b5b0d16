"""The contrasts between a study's arms, with their intervals and verdicts."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from robustbench_clo.core.intervals import Interval
from robustbench_clo.studies.definition import Contrast
from robustbench_clo.studies.intervals import image_radius, reach, t_radius
from robustbench_clo.studies.measuring import REACHED, Measured, Measurement
from robustbench_clo.training.schedule import HISTORY_POINTS

UNCONVERGED = "an attack had not converged"
NEGLIGIBLE = 0.02

Verdict = Literal["higher", "lower", "no effect larger than 2 points", "within noise", "no verdict"]
NO_EFFECT: Verdict = "no effect larger than 2 points"
type Arms = Mapping[str, Sequence[Measurement]]
"""The measurements of one metric, by arm and in the order of the seeds."""


@dataclass(frozen=True)
class Effect:
    """One contrast on one metric: its mean over seeds, its 95% interval, and what that interval shows."""

    contrast: str
    metric: str
    seeds: int
    mean: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    reason: str


def effects(contrasts: Sequence[Contrast], measured: Measured, unconverged: Collection[str]) -> Iterator[Effect]:
    """Each contrast's effect on each metric that all its arms have. `unconverged` names the undertrained arms."""
    by_metric: dict[str, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for each in sorted(measured, key=lambda each: each.seed):
        by_metric[each.metric][each.arm].append(each)
    for contrast in contrasts:
        for metric, arms in by_metric.items():
            if contrast.weights.keys() <= arms.keys():
                yield _effect(contrast, metric, {name: arms[name] for name in contrast.weights}, measured, unconverged)


def mean_and_interval(weights: Mapping[str, float], arms: Arms, measured: Measured) -> tuple[float, Interval | None]:
    """The mean of a weighted sum of arms, and its 95% interval over seeds and images, which is None for one seed."""
    seeds = zip(*arms.values(), strict=True)
    paired = [sum(weights[each.arm] * (each.value or 0) for each in same_seed) for same_seed in seeds]
    if len(paired) < 2:
        return paired[0], None
    mean, radius = fmean(paired), math.hypot(t_radius(paired), *_radii_beyond_seeds(weights, arms, measured))
    return mean, (mean - radius, mean + radius)


def _radii_beyond_seeds(weights: Mapping[str, float], arms: Arms, measured: Measured) -> Iterator[float]:
    """The uncertainty that each set of images adds. For the speed of training, it is the spacing of the history."""
    for names in _by_images(arms):
        own = [weights[name] for name in names]
        if arms[names[0]][0].metric == REACHED:
            yield reach(own) / HISTORY_POINTS
        else:
            yield image_radius(own, [np.array([measured[each] for each in arms[name]], float) for name in names])


def _by_images(arms: Arms) -> list[list[str]]:
    """The arms' names, in groups that were scored on the same images."""
    groups = defaultdict(list)
    for name, seeds in arms.items():
        groups[seeds[0].images].append(name)
    return list(groups.values())


def _effect(contrast: Contrast, metric: str, arms: Arms, measured: Measured, unconverged: Collection[str]) -> Effect:
    parts = [each for seeds in arms.values() for each in seeds]
    seeds = len(parts) // len(arms)
    if missed := [each.arm for each in parts if each.value is None]:
        return Effect(contrast.name, metric, seeds, None, None, None, "no verdict", f"{missed[0]!r} did not reach it")
    mean, interval = mean_and_interval(contrast.weights, arms, measured)
    reasons = [f"{name!r} has not converged" for name in arms if name in unconverged]
    reasons += ["the arms were scored on different images"] * (not _comparable(contrast, arms))
    reasons += [f"{each.arm} is the source, so for it the attack is no transfer" for each in parts if each.is_source]
    reasons += ["there is one seed"] * (interval is None)
    verdict = _verdict(*interval) if interval and not reasons else "no verdict"
    reasons += ["every arm is at zero"] * (not any(each.value for each in parts))
    reasons += [UNCONVERGED] * (not all(each.converged for each in parts))
    low, high = interval or (None, None)
    return Effect(contrast.name, metric, seeds, mean, low, high, verdict, next(iter(reasons), ""))


def _verdict(low: float, high: float) -> Verdict:
    if low > 0 or high < 0:
        return "higher" if low > 0 else "lower"
    return NO_EFFECT if max(-low, high) <= NEGLIGIBLE else "within noise"


def _comparable(contrast: Contrast, arms: Arms) -> bool:
    """Whether the arms were scored on the same images, or else their weights sum to zero on each set of images."""
    totals = [sum(contrast.weights[name] for name in names) for names in _by_images(arms)]
    return len(totals) == 1 or all(abs(total) < 1e-9 for total in totals)
