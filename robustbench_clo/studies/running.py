"""Trains and evaluates a study's runs. Finished work is found again, so a second call resumes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from robustbench_clo.errors import blamed
from robustbench_clo.evaluation import Report, evaluate, rows_of
from robustbench_clo.models import load_model
from robustbench_clo.models.folder import Config, is_model_folder, read_config
from robustbench_clo.protocols import Progress
from robustbench_clo.store import Store
from robustbench_clo.studies.definition import Evaluation, Study
from robustbench_clo.studies.planning import Run, runs_of
from robustbench_clo.team import Team, as_team, current_team
from robustbench_clo.training.api import train
from robustbench_clo.training.data import remembering


@dataclass(frozen=True)
class Outcome:
    run: Run
    config: Config | None
    reports: list[tuple[Evaluation, Report]] = field(default_factory=list)

    @property
    def model(self) -> dict[str, Any]:
        """The options of `evaluate` that name it."""
        arm = self.run.arm
        if self.config is None:
            options = arm.model_dump(
                include={"model", "checkpoint", "size", "test_size", "crop", "label_map"}, exclude_none=True
            )
            return options | {"defense": self.run.defenses}
        if self.config.own_network:
            return {"model": arm.model, "checkpoint": self.run.folder, "label_map": arm.label_map}
        return {"model": self.run.folder, "label_map": arm.label_map}


def run_study(study: Study, root: Path, device: str | None, progress: Progress) -> list[Outcome]:
    """Workers deal out whole models and evaluations, so their number changes no result."""
    outcomes: dict[tuple[str, int], Outcome] = {}
    runs, team, store = runs_of(study, root), current_team(), Store(root)
    team.require_shared(root)
    # Alone, seed after seed. One seed might not keep several workers busy.
    rounds = [runs] if team.size > 1 else [[run for run in runs if run.seed == seed] for seed in range(study.seeds)]
    with remembering(), as_team(Team()):
        for now in rounds:
            models = list({run.folder: run for run in now if run.arm.train}.values())
            finished = team.gather([is_model_folder(run.folder) for run in models])[0]
            for _, run in team.share(sorted(zip(finished, models, strict=True), key=itemgetter(0))):
                with _named(run, progress) as report:
                    train(**run.training, out=run.folder, device=device, progress=report)
            team.wait()
            for run in now:
                outcomes[run.arm.name, run.seed] = Outcome(run, read_config(run.folder) if run.arm.train else None)
            jobs, done = [(run, each) for run in now for each in study.evaluations_of(run.arm)], {}
            for at, (run, evaluation) in team.share(list(enumerate(jobs))):
                with _named(run, progress) as report:
                    done[at] = _evaluate(evaluation, outcomes, run, device, report).manifests[0].key
            for (run, evaluation), key in zip(jobs, team.merge(done), strict=True):
                manifests = [store.read_manifest(key)]
                found = Report(rows_of(manifests, store), [], store, manifests)
                outcomes[run.arm.name, run.seed].reports.append((evaluation, found))
    return list(outcomes.values())


def _evaluate(
    evaluation: Evaluation, outcomes: dict[tuple[str, int], Outcome], run: Run, device: str | None, progress: Progress
) -> Report:
    """Every run gets the same images and the same attack seed."""
    options = evaluation.model_dump(exclude={"name", "arms"}, exclude_none=True)
    if name := evaluation.source_arm:
        source = outcomes.get((name, run.seed), outcomes[name, 0]).model
        named = source["model"], source.get("checkpoint"), source.get("size")
        options["source"] = load_model(*named) if named[1] else named[0]
    model = outcomes[run.arm.name, run.seed].model
    return evaluate(dataset=run.arm.dataset, **model, **options, out=run.root, device=device, progress=progress)


@contextmanager
def _named(run: Run, progress: Progress) -> Iterator[Progress]:
    name = f"{run.arm.name}, seed {run.seed}" if run.arm.train else run.arm.name
    with blamed(name):
        yield lambda stage, share: progress(f"{name}: {stage}", share)
