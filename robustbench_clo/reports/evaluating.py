"""The public `evaluate`, which attacks each model in turn and writes the table and the page."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from robustbench_clo.core.errors import CloBenchError, errors_in, explained
from robustbench_clo.core.files import write_report
from robustbench_clo.core.options import takes
from robustbench_clo.core.threats import parse_budgets
from robustbench_clo.evaluation.api import example_folders, open_job
from robustbench_clo.evaluation.options import EvaluateOptions
from robustbench_clo.evaluation.report import ModelReport
from robustbench_clo.models.loading import require_model
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.plugins.chains import listed
from robustbench_clo.reports.options import ReportOptions
from robustbench_clo.reports.report import TABLE_FORMATS, Report
from robustbench_clo.runtime.workers import current_workers
lazy from robustbench_clo.reports.joining import join
lazy from robustbench_clo.reports.model_page import model_page


@takes(ReportOptions)
def evaluate(options: ReportOptions) -> Report:
    """Attack a classifier, or each of several, and measure how much accuracy it keeps.

    Without a `dataset`, a model folder from `train` is scored on its own held-out images, and any other model on 20
    ImageNet photos. Without `out`, the records go to a temporary folder.

    Returns:
        A report. Its `rows` hold the scores of each model and attack at each budget, and of a model's worst case if
        there are several attacks. Its `notes` say how to read them, `to_frame()` gives them as a DataFrame, and
        `records()` gives the result for each image. With `board`, its `leaderboard` has the board's rows and yours.

    Raises:
        CloBenchError: An option, a model or the data cannot be used. The message says what to change.

    Example:
        >>> report = evaluate("resnet50", attack="npixel", budget=[1, 4])
        >>> for row in report.rows:
        ...     print(row.budget, row.clean_acc, row.attack_acc)
    """
    if options.budget is not None:
        options = replace(options, budget=parse_budgets(options.budget))  # an iterator would serve one model only
    models, leads = _models_of(options), current_workers().leads
    tables = [_writable(file, "--table", TABLE_FORMATS, options.dataset) for file in listed(options.table) if leads]
    page = _writable(options.report, "--report", (".html", ".htm")) if options.report and leads else None
    if options.board is not None:
        report = join(options, models)
    elif len(models) > 1:
        report = Report(_compared(options, models))
    else:
        with open_job(replace(options, model=models[0])) as job:
            report = Report([job.run()])
            if page:
                options.progress("Writing the page", 0)
                write_report(page, model_page(report.models[0], job.task, options))
    for file in tables:
        write_report(file, report.table_as(file.suffix.lower()))
    return report


def _models_of(options: ReportOptions) -> list[ModelSpec]:
    """The distinct models, after refusing the options that fit only one."""
    given = options.model if isinstance(options.model, list | tuple) else [options.model]
    distinct: dict[object, ModelSpec] = {}
    for model in map(ModelSpec.parse, given):
        distinct.setdefault(model.location or id(model.given), model)
    if not distinct:
        raise CloBenchError("Give at least one model.")
    if len(distinct) > 1 and options.checkpoint:
        raise CloBenchError(
            "--checkpoint holds one model's weights, and --model is given several times. Run a command for each with "
            "the same --out, and compare them with `clo-bench leaderboard`."
        )
    if len(distinct) > 1 and options.report:
        raise CloBenchError(
            "--report is a page on one model, and --model is given several times. Compare them with --table, and "
            "then ask for each one's page. With the same --out, no attack runs twice."
        )
    return list(distinct.values())


def _writable(given: Any, option: str, endings: Sequence[str], dataset: Any = None) -> Path:
    """Refuse a file that could not be written, before the attack and not after it."""
    file = Path(given).expanduser()
    if file.suffix.lower() not in endings:
        raise CloBenchError(f"{option} {file} must end in one of {', '.join(endings)}.")
    if file.is_dir():
        raise CloBenchError(f"{option} {file} is a folder. Name a file.")
    is_list = file.suffix.lower() == ".csv" and isinstance(dataset, str | os.PathLike)
    data = Path(dataset).expanduser().resolve() if is_list else None
    if data and data.exists() and file.resolve().is_relative_to(data):
        raise CloBenchError(f"{option} {file} lies in the data set, and would pass for its labels. Put it elsewhere.")
    with explained(f"{file} cannot be written", f"Choose another {option}."):
        # A list of labels may also lie beside its images.
        if file.suffix.lower() == ".csv" and file.exists() and not _is_empty_or_ours(file):
            raise CloBenchError(f"{option} {file} exists, and is no table of results. Name another file.")
        file.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=file.parent).close()
    return file


def _is_empty_or_ours(table: Path) -> bool:
    with table.open("rb") as lines:
        header = lines.readline()
    return not header or b"clean_acc" in header


def _compared(options: EvaluateOptions, models: Sequence[ModelSpec]) -> list[ModelReport]:
    """Attack the models one after the other, so that only one is in memory at a time."""
    titles = [model.name or f"Model {number}" for number, model in enumerate(models, 1)]
    short = [Path(model.name).name or f"model_{number}" for number, model in enumerate(models, 1)]
    folders = example_folders(options.save_examples, short)

    def options_for(at: int) -> EvaluateOptions:
        def progress(stage: str, share: float) -> None:
            options.progress(f"{titles[at]}: {stage}", share)

        return replace(options, model=models[at], save_examples=folders[at], progress=progress)

    for model in models:
        require_model(model)
    # Only loading shows a misspelt factory, or a model that does not fit the data. The first one shows it in time.
    for at in range(1, len(models)):
        with errors_in(titles[at]), open_job(options_for(at)):
            pass

    def attacked(at: int) -> ModelReport:
        with errors_in(titles[at]), open_job(options_for(at)) as job:
            return job.run()

    return _told_apart(list(map(attacked, range(len(models)))), models)


def _told_apart(reports: Sequence[ModelReport], models: Sequence[ModelSpec]) -> list[ModelReport]:
    """Name models that share a name by their paths as typed, or objects by their places in the list."""
    names = [report.name for report in reports]
    return [
        report if names.count(report.name) == 1 else report.renamed(model.name or f"{report.name} #{number}")
        for number, (report, model) in enumerate(zip(reports, models, strict=True), 1)
    ]
