"""What a study measured for each arm and seed, with the outcome for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from robustbench_clo.core.files import key_of
from robustbench_clo.evaluation.report import ModelReport
from robustbench_clo.models.folder import ModelConfig
from robustbench_clo.studies.definition import Study
from robustbench_clo.studies.running import RunResult

CLEAN, REACHED = "clean accuracy", "share of steps to the baseline's accuracy"
GOAL_TOLERANCE = 0.01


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
    """A key of the images that it was measured on, and of their order."""
    is_source: bool = False
    """True for a transfer to the very model that it was crafted on."""


type Outcomes = NDArray[np.bool_] | None
"""For each image, whether it counts towards an accuracy. It is None for the speed of training."""
type Measured = dict[Measurement, Outcomes]


def measurements(study: Study, results: Sequence[RunResult]) -> Measured:
    """Each run's clean accuracy, speed of convergence, and attacked and certified accuracies."""
    configs = {(result.run.arm.name, result.run.seed): result.config for result in results}
    compared = {name for contrast in study.contrasts for name in contrast.weights}
    measured: Measured = {}
    for result in results:
        arm, seed, config = result.run.arm, result.run.seed, result.config
        measured.update(_clean(result))
        baseline = configs[study.baseline_of(arm).name, seed] if config and arm.name in compared else None
        if config and baseline and validated(config, baseline):
            n, images = config.images["validation"], key_of(config.dataset, config.images)
            measured[Measurement(arm.name, seed, REACHED, _reached(config, baseline), n, images=images)] = None
        measured.update(_attacked(result))
    return measured


def _clean(result: RunResult) -> Iterator[tuple[Measurement, Outcomes]]:
    arm, seed, config = result.run.arm.name, result.run.seed, result.config
    if config and config.test_accuracy is not None:
        n = config.images["test"]
        yield Measurement(arm, seed, CLEAN, config.test_accuracy, n, images=config.test_key), config.test_outcomes
    elif result.reports:
        report = result.reports[0][1]
        row, images = report.rows[0], report.manifests[0].images_key
        yield Measurement(arm, seed, CLEAN, row.clean_acc, row.n, images=images), _outcomes(report)[0, 0]


def _attacked(result: RunResult) -> Iterator[tuple[Measurement, Outcomes]]:
    arm, seed, certified_at = result.run.arm.name, result.run.seed, set()
    for evaluation, report in result.reports:
        images, identity = report.manifests[0].images_key, report.manifests[0].identity
        is_source = identity.source == identity.model
        for row, (_, robust, certified) in zip(report.rows, _outcomes(report), strict=True):
            metric = f"{evaluation.title} at {row.budget}"
            yield Measurement(arm, seed, metric, row.attack_acc, row.n, row.converged, images, is_source), robust
            if row.certified_acc is not None and row.budget not in certified_at:
                certified_at.add(row.budget)
                metric = f"certified at {row.budget}"
                yield Measurement(arm, seed, metric, row.certified_acc, row.n, images=images), certified


def _outcomes(report: ModelReport) -> NDArray[np.bool_]:
    """Which images are correct, robust and certified, as [budgets, 3, images]."""
    units = report.store.arrays(report.manifests[0])
    return np.concat([np.stack([each.clean_correct, each.robust, each.certified.astype(bool)], 1) for each in units], 2)


def validated(*configs: ModelConfig) -> bool:
    """Whether all of these training runs measured their validation accuracy."""
    return all(config.history and config.history[-1].validation_accuracy is not None for config in configs)


def _reached(config: ModelConfig, baseline: ModelConfig) -> float | None:
    """The share of the baseline's steps after which the run first came near the baseline's final accuracy.

    Without the tolerance, an equally good arm would miss the goal half the time.
    """
    goal, steps = (baseline.history[-1].validation_accuracy or 0) - GOAL_TOLERANCE, baseline.history[-1].step
    return next((point.step / steps for point in config.history if (point.validation_accuracy or 0) >= goal), None)
