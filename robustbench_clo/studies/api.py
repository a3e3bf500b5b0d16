"""`study` runs any grid, and `ablate` the one of a defense against a curriculum."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.files import key_of
from robustbench_clo.core.outputs import OutputFolder
from robustbench_clo.core.types import Budgets, PathLike, Progress, no_progress
from robustbench_clo.curricula.specs import CurriculumSpec
from robustbench_clo.evaluation.api import attacks_and_budgets
from robustbench_clo.plotting.plots import export
from robustbench_clo.plugins.chains import joined, listed
from robustbench_clo.records.store import Store
from robustbench_clo.reports.api import FORMATS, publish
from robustbench_clo.reports.results import StoredEvaluation
from robustbench_clo.reports.tables import Table, as_csv, as_markdown
from robustbench_clo.runtime.devices import choose_device
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.studies import summary
from robustbench_clo.studies.checking import check_against_data, check_names
from robustbench_clo.studies.definition import Study, read_study, study_of
from robustbench_clo.studies.effects import Effect, Measurement, doubt_about, effects, measurements
from robustbench_clo.studies.figures import effects_figure, training_figure
from robustbench_clo.studies.planning import size_of
from robustbench_clo.studies.running import RunResult, run_study

OUTPUTS = (
    "summary.md",
    "measurements.csv",
    "effects.csv",
    "effects.p[nd][gf]",
    "training.p[nd][gf]",
    *(f"leaderboard{each}" for each in FORMATS),
    "figures/[0-9]-*.p[nd][gf]",
)
ARMS = "neither", "curriculum only", "volumizer only", "both"
CONTRASTS = {"curriculum": (-0.5, 0.5, -0.5, 0.5), "volumizer": (-0.5, -0.5, 0.5, 0.5), "interaction": (1, -1, -1, 1)}


@dataclass(frozen=True)
class Findings:
    tables: list[Table]
    notes: list[str]
    measurements: list[Measurement] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)


def study(
    definition: PathLike | Mapping[str, Any],
    out: PathLike = "runs",
    *,
    settings: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    device: str | None = None,
    progress: Progress = no_progress,
) -> Findings:
    """Run the study in a TOML file, or in a mapping of that form. A second call resumes or reuses it."""
    if isinstance(definition, Mapping):
        return _run(study_of(definition, settings or {}), "study", True, out, dry_run, device, progress)
    path = Path(definition).expanduser()
    return _run(read_study(path, settings or {}), path.stem, bool(settings), out, dry_run, device, progress)


def ablate(
    model: str,
    dataset: PathLike,
    out: PathLike = "runs",
    *,
    seeds: int = 3,
    defense: str | Sequence[str] = "prosis3d",
    curriculum: str = "mi",
    pretrained: bool = False,
    steps: int = 2000,
    batch_size: int = 64,
    size: int | None = None,
    train_limit: int | None = None,
    attack: str | Sequence[str] = ("npixel-random", "standard:quick"),
    budget: Budgets | None = None,
    queries: int | None = None,
    limit: int = 100,
    dry_run: bool = False,
    device: str | None = None,
    progress: Progress = no_progress,
) -> Findings:
    """Train and evaluate four arms: with and without the defense, and with and without the curriculum."""
    if set(listed(defense)) <= {"none"} or CurriculumSpec.parse(curriculum).name == "none":
        raise CloBenchError("The four arms need a --defense and a --curriculum. Compare fewer with a study file.")
    for option, value, least in (
        ("seeds", seeds, 1),
        ("steps", steps, 1),
        ("batch-size", batch_size, 2),
        ("limit", limit, 1),
    ):
        whole_number(option, value, least)
    training = {"steps": steps, "batch_size": batch_size, "limit": train_limit, "pretrained": pretrained or None}
    parts = [(None, "none"), (None, curriculum), (listed(defense), "none"), (listed(defense), curriculum)]
    budgets = attacks_and_budgets(attack, budget)[1]
    definition = {
        "title": f"{Path(model).name} on {Path(dataset).name}: {joined(listed(defense))} against {curriculum}",
        "seeds": seeds,
        "defaults": {"model": str(model), "dataset": str(dataset), "size": size, "train": training},
        "arm": [
            {"name": name, "defense": defenses, "train": {"curriculum": order}}
            for name, (defenses, order) in zip(ARMS, parts, strict=True)
        ],
        "evaluate": [
            {"attack": each, "budget": budgets[:1] if budget is None else budgets, "queries": queries, "limit": limit}
            for each in listed(attack)
        ],
        "contrast": [{"name": name, "weights": dict(zip(ARMS, row, strict=True))} for name, row in CONTRASTS.items()],
    }
    return _run(study_of(definition, {}), "ablation", True, out, dry_run, device, progress)


def _run(
    study: Study, name: str, varied: bool, out: PathLike, dry_run: bool, device: str | None, progress: Progress
) -> Findings:
    """A name that several `varied` studies may have gets a hash, so that none replaces another's tables."""
    root, name = (
        Path(out).expanduser(),
        name + f"-{key_of(repr((study.title, study.arm, study.evaluate, study.contrast)))[:6]}" * varied,
    )
    choose_device(device)
    check_names(study, root)
    if dry_run:
        table, sentence = size_of(study, root)
        return Findings([table], [sentence])
    check_against_data(study, root)
    folder = OutputFolder(root / "studies" / name)
    folder.require_free(folder.names(*OUTPUTS))
    results = run_study(study, root, device, progress)
    findings = _findings(study, results)
    if current_workers().leads:
        _write(study, findings, results, Store(root), folder, progress)
    current_workers().wait()
    findings.notes.append(f"Tables and figures are in {folder.path}.")
    return findings


def _write(
    study: Study,
    findings: Findings,
    results: Sequence[RunResult],
    store: Store,
    folder: OutputFolder,
    progress: Progress,
) -> None:
    folder.remove_ours(bool, *OUTPUTS)  # or they would pass for this run's
    folder.write("summary.md", as_markdown(findings.tables, findings.notes))
    measured = [
        {name: value for name, value in asdict(each).items() if name not in ("images", "is_source")}
        for each in findings.measurements
    ]
    folder.write("measurements.csv", as_csv(measured))
    if findings.effects:
        folder.write("effects.csv", as_csv(list(map(asdict, findings.effects))))
    drawn = {
        "effects": effects_figure(study.title, findings.effects),
        "training": training_figure(study.title, results),
    }
    for subject, figure in drawn.items():
        if figure:
            export(figure, folder, subject)
    evaluations = {}
    for result in results:
        alias = result.run.arm.name + f", seed {result.run.seed}" * (len(study.seeds_of(result.run.arm)) > 1)
        for [manifest] in (report.manifests for _, report in result.reports):
            evaluations[manifest.key] = StoredEvaluation(store, manifest, alias)
    if evaluations:
        files = [(suffix, partial(folder.write, f"leaderboard{suffix}")) for suffix in FORMATS]
        publish(list(evaluations.values()), files, (folder, "figures/"), 0, None, progress)


def _findings(study: Study, results: Sequence[RunResult]) -> Findings:
    doubts = {
        arm.name: doubt_about([each.config for each in results if each.config and each.run.arm is arm])
        for arm in study.arm
        if arm.train
    }
    measured = list(measurements(study, results))
    found = list(effects(study.contrasts, measured, doubts))
    tables = [
        summary.arms_table(study.title or "Accuracy", measured),
        summary.compute_table(results, doubts),
        summary.effects_table(found),
    ]
    return Findings(
        [table for table in tables if table.rows], [summary.LEGEND, *summary.sentences(found)], measured, found
    )
