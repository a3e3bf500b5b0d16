"""Trains and evaluates a study's runs. Finished work is found again, so a second call resumes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robustbench_clo.errors import blamed
from robustbench_clo.evaluation import Report, evaluate
from robustbench_clo.models import load_model
from robustbench_clo.models.folder import Config
from robustbench_clo.protocols import Progress
from robustbench_clo.studies.definition import Study
from robustbench_clo.studies.planning import Run, runs_of
from robustbench_clo.training.api import train
from robustbench_clo.training.data import remembering


@dataclass(frozen=True)
class Outcome:
    run: Run
    config: Config | None
    reports: list[tuple[str, Report]] = field(default_factory=list)
    """Each with its evaluation's title."""

    @property
    def model(self) -> dict[str, Any]:
        """The options of `evaluate` that name it."""
        arm = self.run.arm
        if self.config is None:
            options = arm.model_dump(include={"model", "checkpoint", "size", "label_map"})
            return options | {"defense": self.run.defenses}
        if self.config.own_network:
            return {"model": arm.model, "checkpoint": self.run.folder, "label_map": arm.label_map}
        return {"model": self.run.folder, "label_map": arm.label_map}


def run_study(study: Study, root: Path, device: str | None, progress: Progress) -> list[Outcome]:
    outcomes: dict[tuple[str, int], Outcome] = {}
    runs = runs_of(study, root)
    with remembering():
        for seed in range(study.seeds):
            now = [run for run in runs if run.seed == seed]
            for run in now:
                with _named(run, progress) as report:
                    config = (
                        train(**run.training, out=run.folder, device=device, progress=report) if run.arm.train else None
                    )
                outcomes[run.arm.name, seed] = Outcome(run, config)
            for run in now:
                with _named(run, progress) as report:
                    _evaluate(study, outcomes, run, device, report)
    return list(outcomes.values())


def _evaluate(
    study: Study, outcomes: dict[tuple[str, int], Outcome], run: Run, device: str | None, progress: Progress
) -> None:
    """Every run gets the same images and the same attack seed."""
    outcome = outcomes[run.arm.name, run.seed]
    for evaluation in study.evaluations_of(run.arm):
        options = evaluation.model_dump(exclude={"name", "arms"}, exclude_none=True)
        if name := evaluation.source_arm:
            source = outcomes.get((name, run.seed), outcomes[name, 0]).model
            named = source["model"], source.get("checkpoint"), source.get("size")
            options["source"] = load_model(*named) if named[1] else named[0]
        report = evaluate(
            dataset=run.arm.dataset, **outcome.model, **options, out=run.root, device=device, progress=progress
        )
        outcome.reports.append((evaluation.title, report))


@contextmanager
def _named(run: Run, progress: Progress) -> Iterator[Progress]:
    name = f"{run.arm.name}, seed {run.seed}" if run.arm.train else run.arm.name
    with blamed(name):
        yield lambda stage, share: progress(f"{name}: {stage}", share)
