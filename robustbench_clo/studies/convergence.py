"""Tests whether each arm was trained to its plateau, by training it once more with half the steps.

One run's curve cannot tell, since it flattens as the learning rate falls to zero, however short the run is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from robustbench_clo.core.types import Progress
from robustbench_clo.models.folder import ModelConfig, read_config
from robustbench_clo.search.checks import at_chance
from robustbench_clo.studies.definition import Study
from robustbench_clo.studies.running import RunResult, train_runs

MIN_VALIDATION_IMAGES, MIN_STEPS = 50, 10
PLATEAU = 0.02
"""An arm is on its plateau if its validation accuracy is within this of that of a run of half the length."""


@dataclass(frozen=True)
class Convergence:
    doubt: str = ""
    """Why the arm has not converged."""
    tested: bool = True

    def __str__(self) -> str:
        return f"no: {self.doubt}" if self.doubt else "yes" if self.tested else "not tested"


def convergence_of(
    study: Study, results: Sequence[RunResult], device: str | None, progress: Progress
) -> dict[str, Convergence]:
    """Judge each arm whose network was trained. Runs of half the length are trained only where a verdict needs them."""
    trained = [(each.run, each.config) for each in results if each.config and each.config.history]
    configs = {first.arm.name: [each for run, each in trained if run.arm is first.arm] for first, _ in trained}
    doubts = {name: too_weak(seeds) for name, seeds in configs.items()}
    halves = {
        run.arm.name: run.halved(config.settings["steps"])
        for run, config in trained
        if run.seed == 0 and study.needs_plateau(run.arm) and not doubts[run.arm.name]
    }
    train_runs(list(halves.values()), device, progress)
    doubts |= {name: still_moving(configs[name], read_config(run.folder)) for name, run in halves.items()}
    return {name: Convergence(doubt, name in halves) for name, doubt in doubts.items()}


def caveats_of(convergence: Mapping[str, Convergence]) -> list[str]:
    """A sentence for the leaderboard on each arm that has not converged."""
    return [
        f"The training of {name!r} has not converged: {each.doubt}." for name, each in convergence.items() if each.doubt
    ]


def too_weak(configs: Sequence[ModelConfig]) -> str:
    """Why the arm with these training runs cannot have converged, or an empty text."""
    config, steps = configs[0], configs[0].settings["steps"]
    if (images := config.images["validation"]) < MIN_VALIDATION_IMAGES:
        return f"it has under {MIN_VALIDATION_IMAGES} validation images to tell by"
    if steps < max(MIN_STEPS, config.images["training"] // config.settings["batch_size"]):
        return "it had under an epoch or under ten steps"
    if at_chance(round(min(map(validation_accuracy, configs)) * images), images, config.majority):
        return "a seed does no better than guessing"
    return ""


def still_moving(configs: Sequence[ModelConfig], half: ModelConfig) -> str:
    """How far these runs are from one of half their length, or an empty text if they are on a plateau."""
    change = fmean(map(validation_accuracy, configs)) - validation_accuracy(half)
    moving = abs(change) > PLATEAU + 1e-9
    return f"its validation accuracy is {100 * change:+.1f} points from that with half the steps" * moving


def validation_accuracy(config: ModelConfig) -> float:
    return config.history[-1].validation_accuracy or 0
