"""What a study measured for each arm and seed, and the contrasts between arms. The training seed is the replication."""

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
LEAST_VALIDATION = 50
LAST_SHARE, STILL_RISING = 0.1, 0.02
"""An arm has not converged if its validation accuracy moved by more than this over the last tenth of its steps.
The falling rate alone adds a point or two there."""
NEAR = 0.01

Verdict = Literal["higher", "lower", "within noise", "no verdict"]


@dataclass(frozen=True)
class Measurement:
    arm: str
    seed: int
    metric: str
    value: float | None
    """A fraction. None if the baseline's accuracy was never reached."""
    n: int
    converged: bool = True
    """False for an attack that was still finding successes."""
    images: str = ""
    """Equal for equal images."""
    is_source: bool = False
    """True for a transfer to the very model that it was crafted on."""


@dataclass(frozen=True)
class Effect:
    contrast: str
    metric: str
    seeds: int
    mean: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    reason: str


def mean_and_interval(values: Sequence[float]) -> tuple[float, Interval | None]:
    """Student's 95% interval."""
    mean = fmean(values)
    if len(values) < 2:
        return mean, None
    radius = float(t.ppf(0.975, len(values) - 1)) * stdev(values) / len(values) ** 0.5
    return mean, (mean - radius, mean + radius)


def measurements(study: Study, results: Sequence[RunResult]) -> Iterator[Measurement]:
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
        if (
            config
            and arm.name in compared
            and (baseline := configs[study.baseline_of(arm).name, seed])
            and validated(config, baseline)
        ):
            n = config.images["validation"]
            yield Measurement(
                arm.name, seed, REACHED, _reached(config, baseline), n, images=key_of(config.dataset, config.images)
            )
        certified = set()
        for evaluation, report in result.reports:
            images, identity = report.manifests[0].images_key, report.manifests[0].identity
            is_source = identity.source == identity.model
            for row in report.rows:
                metric = f"{evaluation.title} at {row.budget}"
                yield Measurement(arm.name, seed, metric, row.attack_acc, row.n, row.converged, images, is_source)
                if row.certified_acc is not None and row.budget not in certified:
                    certified.add(row.budget)
                    yield Measurement(
                        arm.name, seed, f"certified at {row.budget}", row.certified_acc, row.n, True, images
                    )


def validated(*configs: ModelConfig) -> bool:
    return all(config.history and config.history[-1].validation_accuracy is not None for config in configs)


def _reached(config: ModelConfig, baseline: ModelConfig) -> float | None:
    """Within `NEAR` of where the baseline ends, since an equal arm would otherwise miss it half the time."""
    goal, steps = (baseline.history[-1].validation_accuracy or 0) - NEAR, baseline.history[-1].step
    return next((point.step / steps for point in config.history if (point.validation_accuracy or 0) >= goal), None)


def doubt_about(configs: Sequence[ModelConfig]) -> str:
    """Why an arm with these runs has not converged, if it has not."""
    if not configs[0].history:
        return ""
    config, steps = configs[0], configs[0].history[-1].step
    if (images := config.images["validation"]) < LEAST_VALIDATION:
        return f"it has under {LEAST_VALIDATION} validation images to tell by"
    if steps * config.settings["batch_size"] < config.images["training"] or len(config.history) < 1 / LAST_SHARE:
        return "it had under an epoch or under ten steps"
    last = [each.history[-1].validation_accuracy or 0 for each in configs]
    if at_chance(round(min(last) * images), images, config.majority):
        return "a seed does no better than guessing"
    before = max(at for at, point in enumerate(config.history) if point.step <= (1 - LAST_SHARE) * steps + 0.5)
    change = fmean(last) - fmean(each.history[before].validation_accuracy or 0 for each in configs)
    moving = abs(change) > STILL_RISING + 1e-9
    return f"its validation accuracy moved {100 * change:+.1f} points in the last tenth" * moving


def effects(contrasts: Sequence[Contrast], measured: Sequence[Measurement], doubts: dict[str, str]) -> Iterator[Effect]:
    by_metric: dict[str, dict[str, dict[int, Measurement]]] = defaultdict(lambda: defaultdict(dict))
    for each in measured:
        by_metric[each.metric][each.arm][each.seed] = each
    for contrast in contrasts:
        for metric, arms in by_metric.items():
            if contrast.weights.keys() <= arms.keys():
                yield _effect(contrast, metric, {name: arms[name] for name in contrast.weights}, doubts)


def _effect(contrast: Contrast, metric: str, arms: dict[str, dict[int, Measurement]], doubts: dict[str, str]) -> Effect:
    seeds, parts = list(next(iter(arms.values()))), [each for arm in arms.values() for each in arm.values()]
    if missed := [each.arm for each in parts if each.value is None]:
        return Effect(
            contrast.name, metric, len(seeds), None, None, None, "no verdict", f"{missed[0]!r} did not reach it"
        )
    paired = [
        sum(weight * (arms[name][seed].value or 0) for name, weight in contrast.weights.items()) for seed in seeds
    ]
    mean, interval = mean_and_interval(paired)
    reasons = [f"{name!r} has not converged" for name in arms if doubts.get(name)]
    reasons += ["the arms were scored on different images"] * (not _paired(contrast, parts))
    reasons += [f"{each.arm} is the source, so for it the attack is no transfer" for each in parts if each.is_source]
    reasons += ["there is one seed"] * (interval is None)
    verdict: Verdict = "no verdict"
    if interval and not reasons:
        # Seeds may agree to the last image by luck, and one image is no effect.
        least = max(abs(weight) for weight in contrast.weights.values()) / min(each.n for each in parts) * 1.001
        clear = not interval[0] <= 0 <= interval[1] and (abs(mean) > least or metric == REACHED)
        verdict = ("higher" if mean > 0 else "lower") if clear else "within noise"
        reasons += ["an attack had not converged"] * (not all(each.converged for each in parts))
    low, high = interval or (None, None)
    return Effect(contrast.name, metric, len(seeds), mean, low, high, verdict, next(iter(reasons), ""))


def _paired(contrast: Contrast, parts: Sequence[Measurement]) -> bool:
    """A contrast may span data sets, as a mean of differences within each."""
    totals: dict[str, float] = defaultdict(float)
    for each in parts:
        totals[each.images] += contrast.weights[each.arm]
    return len(totals) == 1 or all(abs(total) < 1e-9 for total in totals.values())
