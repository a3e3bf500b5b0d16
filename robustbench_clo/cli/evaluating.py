"""The commands `evaluate` and `verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo.cli import terminal
from robustbench_clo.cli.shared import AsJson, Device, given, shared_work, user_errors, with_options
from robustbench_clo.evaluation.options import EvaluateOptions


@with_options(EvaluateOptions, out=Path("runs"))
def evaluate(*, as_json: AsJson = False, **options: Any) -> None:
    """Attack a model, and print the accuracy that it keeps.

    Examples:
      clo-bench evaluate --model resnet50 --attack npixel --budget 1,4
      clo-bench evaluate --model resnet50 --defense lgs --attack patch --budget 5%
      clo-bench evaluate --model net.py:build --dataset cifar10 --attack standard
    """
    with shared_work() as progress:
        report = clo.evaluate(**given(options), progress=progress)
    if as_json:
        print(json.dumps([asdict(row) for row in report.rows], indent=2))
    else:
        terminal.print_rows(report.rows)
    for note in [*report.notes, f"Records are in {options['out']}."]:
        terminal.say(note, stderr=as_json)


def verify(
    folder: Annotated[Path, Argument(help="Check this results folder, which `evaluate` wrote.")],
    model: Annotated[str | None, Option(help="Replay on this model. A file.py runs only if it is named here.")] = None,
    dataset: Annotated[str | None, Option(help="Read the images from this data set, if they have moved.")] = None,
    defense: Annotated[list[str] | None, Option(help="Use this defense. A file.py must be named here.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Load --model's weights from this file or `train` folder.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Check stored results by running their edits through the model again.

    The exit status is 1 if a check fails, and 3 if none fails but an evaluation was skipped.

    Examples:
      clo-bench verify runs
      clo-bench verify runs --model net.py:build --dataset photos
    """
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
