"""What a study measured for each arm and seed, and the contrasts between arms. Training seeds are the replicates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from scipy.stats import t

from robustbench_clo.core.files import key_of
from robustbench_clo.core.intervals import Interval
from robustbench_clo.models.folder import ModelConfig
from robustbench_clo.search.checks import at_chance
from robustbench_clo.studies.definition import Contrast, Study
from robustbench_clo.studies.running import RunResult

CLEAN, REACHED = "clean accuracy", "share of steps to the baseline's accuracy"
UNCONVERGED = "an attack had not converged"
MIN_VALIDATION_IMAGES = 50
LAST_SHARE, STILL_RISING = 0.1, 0.02
"""An arm has not converged if its validation accuracy moved by more than this over the last tenth of its steps.
The falling rate alone adds a point or two there."""
GOAL_TOLERANCE = 0.01

Verdict = Literal["higher", "lower", "within noise", "no verdict"]


@dataclass(frozen=True)
class Measurement:
    arm: str
    seed: int
    metric: str
    value: float | None
    """A fraction, or None if the arm never reached the baseline's accuracy."""
    n: int
    converged: bool = True
    """False for an attack that was still finding successes."""
    images: str = ""
    """A key of the images that it was measured on."""
    is_source: bool = False
    """True for a transfer to the very model that it was crafted on."""


@dataclass(frozen=True)
class Effect:
    """One contrast on one metric: its mean over seeds, its 95% interval, and whether it stands out from noise."""

    contrast: str
    metric: str
    seeds: int
    mean: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    reason: str


def mean_and_interval(values: Sequence[float]) -> tuple[float, Interval | None]:
    """The mean and its 95% Student's t interval, which is None for a single value."""
    mean = fmean(values)
    if len(values) < 2:
        return mean, None
    radius = float(t.ppf(0.975, len(values) - 1)) * stdev(values) / len(values) ** 0.5
    return mean, (mean - radius, mean + radius)


def measurements(study: Study, results: Sequence[RunResult]) -> Iterator[Measurement]:
    """Each run's clean accuracy, speed of convergence, and attacked and certified accuracies."""
    configs = {(result.run.arm.name, result.run.seed): result.config for result in results}
    compared = {name for contrast in study.contrasts for name in contrast.weights}
    for result in results:
        arm, seed, config = result.run.arm, result.run.seed, result.config
        if config and config.test_accuracy is not None:
            n = config.images["test"]
            yield Measurement(arm.name, seed, CLEAN, config.test_accuracy, n, images=config.test_key)
        elif result.reports:
            report = result.reports[0][1]
            row, images = report.rows[0], report.manifests[0].images_key
            yield Measurement(arm.name, seed, CLEAN, row.clean_acc, row.n, images=images)
        baseline = configs[study.baseline_of(arm).name, seed] if config and arm.name in compared else None
        if config and baseline and validated(config, baseline):
            n, images = config.images["validation"], key_of(config.dataset, config.images)
            yield Measurement(arm.name, seed, REACHED, _reached(config, baseline), n, images=images)
        certified = set()
        for evaluation, report in result.reports:
            images, identity = report.manifests[0].images_key, report.manifests[0].identity
            is_source = identity.source == identity.model
            for row in report.rows:
                metric = f"{evaluation.title} at {row.budget}"
                yield Measurement(arm.name, seed, metric, row.attack_acc, row.n, row.converged, images, is_source)
                if row.certified_acc is not None and row.budget not in certified:
                    certified.add(row.budget)
                    metric = f"certified at {row.budget}"
                    yield Measurement(arm.name, seed, metric, row.certified_acc, row.n, images=images)


def validated(*configs: ModelConfig) -> bool:
    """Whether all of these training runs measured their validation accuracy."""
    return all(config.history and config.history[-1].validation_accuracy is not None for config in configs)


def _reached(config: ModelConfig, baseline: ModelConfig) -> float | None:
    """The share of the baseline's steps after which the run first came near the baseline's final accuracy.

    Without the tolerance, an equally good arm would miss the goal half the time.
    """
    goal, steps = (baseline.history[-1].validation_accuracy or 0) - GOAL_TOLERANCE, baseline.history[-1].step
    return next((point.step / steps for point in config.history if (point.validation_accuracy or 0) >= goal), None)


def why_not_converged(configs: Sequence[ModelConfig]) -> str:
    """Why the arm with these training runs has not converged, or an empty text if it has."""
    if not configs[0].history:
        return ""
    config, steps = configs[0], configs[0].history[-1].step
    if (images := config.images["validation"]) < MIN_VALIDATION_IMAGES:
        return f"it has under {MIN_VALIDATION_IMAGES} validation images to tell by"
    if steps * config.settings["batch_size"] < config.images["training"] or len(config.history) < 1 / LAST_SHARE:
        return "it had under an epoch or under ten steps"
    last = [each.history[-1].validation_accuracy or 0 for each in configs]
    if at_chance(round(min(last) * images), images, config.majority):
        return "a seed does no better than guessing"
    before = max(at for at, point in enumerate(config.history) if point.step <= (1 - LAST_SHARE) * steps + 0.5)
    change = fmean(last) - fmean(each.history[before].validation_accuracy or 0 for each in configs)
    moving = abs(change) > STILL_RISING + 1e-9
    return f"its validation accuracy moved {100 * change:+.1f} points in the last tenth" * moving


def effects(
    contrasts: Sequence[Contrast], measured: Sequence[Measurement], unconverged: dict[str, str]
) -> Iterator[Effect]:
    """Each contrast's effect on each metric that all its arms have. `unconverged` holds `why_not_converged` by arm."""
    by_metric: dict[str, dict[str, dict[int, Measurement]]] = defaultdict(lambda: defaultdict(dict))
    for each in measured:
        by_metric[each.metric][each.arm][each.seed] = each
    for contrast in contrasts:
        for metric, arms in by_metric.items():
            if contrast.weights.keys() <= arms.keys():
                yield _effect(contrast, metric, {name: arms[name] for name in contrast.weights}, unconverged)


def _effect(
    contrast: Contrast, metric: str, arms: dict[str, dict[int, Measurement]], unconverged: dict[str, str]
) -> Effect:
    seeds, parts = list(next(iter(arms.values()))), [each for arm in arms.values() for each in arm.values()]
    if missed := [each.arm for each in parts if each.value is None]:
        reason = f"{missed[0]!r} did not reach it"
        return Effect(contrast.name, metric, len(seeds), None, None, None, "no verdict", reason)
    paired = [
        sum(weight * (arms[name][seed].value or 0) for name, weight in contrast.weights.items()) for seed in seeds
    ]
    mean, interval = mean_and_interval(paired)
    reasons = [f"{name!r} has not converged" for name in arms if unconverged.get(name)]
    reasons += ["the arms were scored on different images"] * (not _comparable(contrast, parts))
    reasons += [f"{each.arm} is the source, so for it the attack is no transfer" for each in parts if each.is_source]
    reasons += ["there is one seed"] * (interval is None)
    verdict: Verdict = "no verdict"
    if interval and not reasons:
        # Seeds may agree exactly by luck, so an effect must also be larger than one image.
        least = max(abs(weight) for weight in contrast.weights.values()) / min(each.n for each in parts) * 1.001
        clear = not interval[0] <= 0 <= interval[1] and (abs(mean) > least or metric == REACHED)
        verdict = ("higher" if mean > 0 else "lower") if clear else "within noise"
        reasons += [UNCONVERGED] * (not all(each.converged for each in parts))
    low, high = interval or (None, None)
    return Effect(contrast.name, metric, len(seeds), mean, low, high, verdict, next(iter(reasons), ""))


def _comparable(contrast: Contrast, parts: Sequence[Measurement]) -> bool:
    """Whether the arms were scored on the same images, or else their weights sum to zero on each set of images."""
    totals: dict[str, float] = defaultdict(float)
    for each in parts:
        totals[each.images] += contrast.weights[each.arm]
    return len(totals) == 1 or all(abs(total) < 1e-9 for total in totals.values())
