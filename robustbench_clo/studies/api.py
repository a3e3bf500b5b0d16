"""`study` runs any grid of training runs and evaluations. `ablate` runs the grid of one defense and one curriculum."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

lazy import pandas as pd

from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.files import key_of
from robustbench_clo.core.outputs import OutputFolder
from robustbench_clo.core.types import Budgets, PathLike, Progress, no_progress
from robustbench_clo.curricula.specs import CurriculumSpec
from robustbench_clo.evaluation.api import attacks_and_budgets
from robustbench_clo.plotting.plots import export
from robustbench_clo.plugins.chains import joined, listed
from robustbench_clo.records.descriptions import Description
from robustbench_clo.records.store import Store
from robustbench_clo.reports.api import FORMATS, publish
from robustbench_clo.reports.results import StoredEvaluation
from robustbench_clo.reports.tables import Table, as_csv, as_frame, as_markdown, for_notebook
from robustbench_clo.runtime.devices import choose_device
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.studies import summary
from robustbench_clo.studies.checking import check_against_data, check_names
from robustbench_clo.studies.convergence import Convergence, caveats_of, convergence_of
from robustbench_clo.studies.definition import Study, read_study, study_of
from robustbench_clo.studies.effects import Effect, effects
from robustbench_clo.studies.figures import effects_figure, training_figure
from robustbench_clo.studies.measuring import Measurement, measurements
from robustbench_clo.studies.planning import size_of
from robustbench_clo.studies.running import RunResult, run_study
from robustbench_clo.training.data import remembering

OUTPUTS = (
    "summary.md",
    "measurements.csv",
    "effects.csv",
    "effects.p[nd][gf]",
    "training.p[nd][gf]",
    *(f"leaderboard{each}" for each in FORMATS),
    "figures/[0-9]-*.p[nd][gf]",
)
"""The patterns of the files that a study writes into its folder."""
MEASURED = "arm", "seed", "metric", "value", "n", "converged"
"""The fields of a measurement that users get. The others only tell which measurements can be compared."""
ARMS = "neither", "curriculum only", "volumizer only", "both"
CONTRASTS = {"curriculum": (-0.5, 0.5, -0.5, 0.5), "volumizer": (-0.5, -0.5, 0.5, 0.5), "interaction": (1, -1, -1, 1)}


@dataclass(frozen=True)
class Findings:
    """The result of `study` or `ablate`. A notebook shows it as its tables."""

    tables: list[Table]
    notes: list[str]
    measurements: list[Measurement] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)

    def to_frame(self) -> pd.DataFrame:
        """Give the measurements as a DataFrame.

        Returns:
            One row for each arm, seed and metric, with the columns of measurements.csv.

        Example:
            >>> findings.to_frame().pivot_table("value", "arm", "metric")
        """
        return as_frame(_measured(self.measurements), MEASURED)

    def effects_frame(self) -> pd.DataFrame:
        """Give the effects as a DataFrame.

        Returns:
            One row for each contrast and metric, with the columns of effects.csv.

        Example:
            >>> findings.effects_frame().query("verdict == 'higher'")
        """
        return as_frame(map(asdict, self.effects), [each.name for each in fields(Effect)])

    def _repr_html_(self) -> str:
        return for_notebook(self.tables, self.notes)


def _measured(measured: Sequence[Measurement]) -> list[dict[str, Any]]:
    return [{name: getattr(each, name) for name in MEASURED} for each in measured]


def study(
    definition: PathLike | Mapping[str, Any],
    out: PathLike = "runs",
    *,
    settings: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    device: str | None = None,
    progress: Progress = no_progress,
) -> Findings:
    """Train and evaluate the arms of a study, and compare them over seeds. Calling it again resumes or reuses the work.

    Args:
        definition: A TOML file as docs/studies.md describes it, or a mapping of the same form.
        out: The folder for the trained models, the records, and the study's tables and figures.
        settings: Values that replace axes of the study's grid, such as `{"patch": [8, 16]}`.
        dry_run: Whether only to check the names and show the size of the work.
        device: The device to run on, such as "cpu" or "cuda". By default one is chosen.
        progress: Called with the name of the current stage and the share of it that is done.

    Returns:
        The `measurements` of each arm and seed, the `effects` between arms, and `tables` and `notes` for reading.
        `to_frame()` and `effects_frame()` give the first two as DataFrames.

    Example:
        >>> import robustbench_clo as clo
        >>> findings = clo.study({
        ...     "seeds": 2,
        ...     "defaults": {"model": "mlp", "dataset": "shapes", "train": {"steps": 20}},
        ...     "arm": [{"name": "plain"}, {"name": "median", "defense": "median"}],
        ...     "evaluate": [{"attack": "npixel-random", "budget": 4, "limit": 20}],
        ... })
        >>> findings.effects[0].contrast
        'median − plain'
    """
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
    """Measure what a defense and a curriculum each add, by training with neither, with each alone, and with both.

    Args:
        model: The network to train, as for `train`.
        dataset: The data set to train and evaluate on, by name or path.
        out: The folder for the trained models, the records, and the tables and figures.
        seeds: How many times each of the four arms is trained.
        defense: The defense, or several to chain.
        curriculum: The curriculum, as for `train`.
        pretrained: Whether to fine-tune timm's weights.
        steps: The number of updates in each training run.
        batch_size: The number of images in each update.
        size: The side of the images, as for `train`.
        train_limit: Train on only this many images.
        attack: One attack or several.
        budget: The budgets, as for `evaluate`. The default is 1 pixel, or a patch of 1%.
        queries: The passes for each image and budget. By default each attack sets its own.
        limit: Attack this many images.
        dry_run: Whether only to check the names and show the size of the work.
        device: The device to run on, such as "cpu" or "cuda". By default one is chosen.
        progress: Called with the name of the current stage and the share of it that is done.

    Returns:
        The findings, as from `study`. The effects are named "curriculum", "volumizer" (whichever defense was given)
        and "interaction".

    Example:
        >>> import robustbench_clo as clo
        >>> findings = clo.ablate("tiny-cnn", "shapes", seeds=2, steps=200, dry_run=True)
        >>> len(findings.tables[0].rows)
        4
    """
    if set(listed(defense)) <= {"none"} or CurriculumSpec.parse(curriculum).name == "none":
        raise CloBenchError("The four arms need a --defense and a --curriculum. Compare fewer with a study file.")
    whole_number("seeds", seeds, 1)
    whole_number("steps", steps, 1)
    whole_number("batch-size", batch_size, 2)
    whole_number("limit", limit, 1)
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
    study: Study, name: str, name_is_shared: bool, out: PathLike, dry_run: bool, device: str | None, progress: Progress
) -> Findings:
    """If other studies may have the same name, a hash is added to it, so that none replaces another's tables."""
    root = Path(out).expanduser()
    if name_is_shared:
        name += f"-{key_of(repr((study.title, study.arm, study.evaluate, study.contrast)))[:6]}"
    choose_device(device)
    check_names(study, root)
    if dry_run:
        table, sentence = size_of(study, root)
        return Findings([table], [sentence])
    check_against_data(study, root)
    folder = OutputFolder(root / "studies" / name)
    folder.require_free(folder.names(*OUTPUTS))
    with remembering():
        results = run_study(study, root, device, progress)
        convergence = convergence_of(study, results, device, progress)
        findings = _findings(study, results, convergence)
    if current_workers().leads:
        _write(study, findings, results, caveats_of(convergence), Store(root), folder, progress)
    current_workers().wait()
    findings.notes.append(f"Tables and figures are in {folder.path}.")
    return findings


def _write(
    study: Study,
    findings: Findings,
    results: Sequence[RunResult],
    caveats: Sequence[str],
    store: Store,
    folder: OutputFolder,
    progress: Progress,
) -> None:
    folder.remove_ours(bool, *OUTPUTS)  # files of an earlier run would be mistaken for this one's
    folder.write("summary.md", as_markdown(findings.tables, findings.notes))
    folder.write("measurements.csv", as_csv(_measured(findings.measurements)))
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
        run = result.run
        name = run.arm.name + f", seed {run.seed}" * (len(study.seeds_of(run.arm)) > 1)
        named = Description(name=name, arm_key=key_of(replace(run, seed=0).folder.name)[:16] if run.arm.train else "")
        for [manifest] in (report.manifests for _, report in result.reports):
            evaluations[manifest.key] = StoredEvaluation(store, manifest, named)
    if evaluations:
        files = [(suffix, partial(folder.write, f"leaderboard{suffix}")) for suffix in FORMATS]
        publish(list(evaluations.values()), files, (folder, "figures/"), 0, None, progress, caveats=caveats)


def _findings(study: Study, results: Sequence[RunResult], convergence: Mapping[str, Convergence]) -> Findings:
    measured = measurements(study, results)
    found = list(effects(study.contrasts, measured, [name for name, each in convergence.items() if each.doubt]))
    tables = [
        summary.arms_table(study.title or "Accuracy", measured),
        summary.compute_table(results, convergence),
        summary.effects_table(found),
    ]
    notes = [summary.LEGEND, *summary.sentences(found)]
    return Findings([table for table in tables if table.rows], notes, list(measured), found)
