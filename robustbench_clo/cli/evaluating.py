"""`evaluate` and `verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo.cli import terminal
from robustbench_clo.cli.shared import AsJson, Device, given, shared_work, user_errors, with_options
from robustbench_clo.core.options import DATASET_HELP
from robustbench_clo.evaluation.options import MODEL_HELP, EvaluateOptions


@with_options(EvaluateOptions, out=Path("runs"))
def evaluate(*, as_json: AsJson = False, **options: Any) -> None:
    """Attack a model, and print the accuracy that it keeps."""
    with shared_work() as progress:
        report = clo.evaluate(**given(options), progress=progress)
    if as_json:
        print(json.dumps([asdict(row) for row in report.rows], indent=2))
    else:
        terminal.print_rows(report.rows)
    for note in [*report.notes, f"Records are in {options['out']}."]:
        terminal.say(note, stderr=as_json)


def verify(
    folder: Annotated[Path, Argument(help="A results folder that `evaluate` wrote.")],
    model: Annotated[str | None, Option(help=f"{MODEL_HELP} A file runs only when named here.")] = None,
    dataset: Annotated[str | None, Option(help=DATASET_HELP)] = None,
    defense: Annotated[list[str] | None, Option(help="As for `evaluate`.")] = None,
    checkpoint: Annotated[Path | None, Option(help="As for `evaluate`.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Replay stored edits against the model. Exits with 1 if a record does not hold, and 3 if any was skipped."""
    with user_errors(), terminal.progress_bar() as progress:
        verdicts = clo.verify(
            folder, model, dataset, defense=defense or None, checkpoint=checkpoint, device=device, progress=progress
        )
    if as_json:
        print(json.dumps([asdict(verdict) for verdict in verdicts], indent=2))
    else:
        terminal.print_verdicts(verdicts)
    if any(verdict.problems for verdict in verdicts):
        raise typer.Exit(1)
    raise typer.Exit(3 if any(verdict.skipped for verdict in verdicts) else 0)
