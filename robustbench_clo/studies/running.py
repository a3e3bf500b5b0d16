"""Trains and evaluates a study's runs. Finished work is found again, so a second call resumes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from robustbench_clo.core.errors import errors_in
from robustbench_clo.core.types import Progress
from robustbench_clo.evaluation.api import open_job
from robustbench_clo.evaluation.options import AttackOptions, EvaluateOptions, ModelOptions
from robustbench_clo.evaluation.report import ModelReport, rows_of
from robustbench_clo.models.folder import ModelConfig, is_model_folder, read_config
from robustbench_clo.models.loading import load_model
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.workers import Workers, as_workers, current_workers
from robustbench_clo.studies.definition import EvaluationEntry, Study
from robustbench_clo.studies.planning import Run, runs_of
from robustbench_clo.training.api import train


@dataclass(frozen=True)
class RunResult:
    run: Run
    config: ModelConfig | None
    reports: list[tuple[EvaluationEntry, ModelReport]] = field(default_factory=list)

    @property
    def model(self) -> dict[str, Any]:
        """The options with which `evaluate` loads this run's model and data."""
        arm = self.run.arm
        if self.config is None:
            return arm.given(ModelOptions) | {"defense": self.run.defenses}
        data = {"dataset": arm.dataset, "label_map": arm.label_map}
        if self.config.own_network:
            return {"model": arm.model, "checkpoint": self.run.folder} | data
        return {"model": self.run.folder} | data


type Results = dict[tuple[str, int], RunResult]
"""The results by arm name and seed."""


def run_study(study: Study, root: Path, device: str | None, progress: Progress) -> list[RunResult]:
    """Train and evaluate every run. Workers take whole models and evaluations, so their number changes no result."""
    results: Results = {}
    runs, workers, store = runs_of(study, root), current_workers(), Store(root)
    workers.require_shared(root)
    # A single worker goes seed by seed. Several take all runs at once, since one seed might not keep them busy.
    rounds = [runs] if workers.size > 1 else [[run for run in runs if run.seed == seed] for seed in range(study.seeds)]
    with as_workers(Workers()):
        for round_runs in rounds:
            with as_workers(workers):
                train_runs([run for run in round_runs if run.arm.train], device, progress)
            for run in round_runs:
                results[run.arm.name, run.seed] = RunResult(run, read_config(run.folder) if run.arm.train else None)
            jobs, done = [(run, each) for run in round_runs for each in study.evaluations_of(run.arm)], {}
            for at, (run, evaluation) in workers.share(list(enumerate(jobs))):
                with _named(run, progress) as report:
                    done[at] = _evaluate(evaluation, results, run, device, report)
            keys = workers.merge({at: each.manifests[0].key for at, each in done.items()})
            for at, (run, evaluation) in enumerate(jobs):
                results[run.arm.name, run.seed].reports.append((evaluation, done.get(at) or _stored(keys[at], store)))
    return list(results.values())


def train_runs(runs: Sequence[Run], device: str | None, progress: Progress) -> None:
    """Train the runs' models, or check those that are finished. Each worker takes whole models."""
    workers, models = current_workers(), list({run.folder: run for run in runs}.values())
    finished = workers.gather([is_model_folder(run.folder) for run in models])[0]
    with as_workers(Workers()):
        for _, run in workers.share(sorted(zip(finished, models, strict=True), key=itemgetter(0))):
            with _named(run, progress) as report:
                train(**run.training, out=run.folder, device=device, progress=report)
    workers.wait()


def _evaluate(
    entry: EvaluationEntry, results: Results, run: Run, device: str | None, progress: Progress
) -> ModelReport:
    """Evaluate one run. All runs get the same images and the same attack seed."""
    options = entry.given(AttackOptions)
    if name := entry.source_arm:
        source = results.get((name, run.seed), results[name, 0]).model
        named = source["model"], source.get("checkpoint"), source.get("size")
        mean, std = source.get("mean"), source.get("std")
        options["source"] = load_model(*named, mean=mean, std=std) if named[1] or std else named[0]
    model = results[run.arm.name, run.seed].model
    with open_job(EvaluateOptions(**model, **options, out=run.root, device=device, progress=progress)) as job:
        return job.run()


@contextmanager
def _named(run: Run, progress: Progress) -> Iterator[Progress]:
    """Put the run's name in front of the errors and the progress reports of the block."""
    name = f"{run.arm.name}, seed {run.seed}" if run.arm.train else run.arm.name
    with errors_in(name):
        yield lambda stage, share: progress(f"{name}: {stage}", share)


def _stored(key: str, store: Store) -> ModelReport:
    """The report of an evaluation that another worker ran."""
    manifests = [store.read_manifest(key)]
    return ModelReport(rows_of(manifests, store), [], store, manifests)
