"""The commands `evaluate` and `verify`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo.cli import terminal
from robustbench_clo.cli.gate import FAIL_UNDER_HELP, judge, parse_threshold
from robustbench_clo.cli.shared import AsJson, Device, given, shared_work, user_errors, with_options
from robustbench_clo.reports.options import ReportOptions
lazy from robustbench_clo.reports.model_table import LEGEND


@with_options(ReportOptions, out=Path("runs"))
def evaluate(
    *, fail_under: Annotated[str | None, Option(help=FAIL_UNDER_HELP)] = None, as_json: AsJson = False, **options: Any
) -> None:
    """Attack a model, or each of several, and print the accuracy that it keeps.

    Examples:
      clo-bench evaluate --model resnet50 --budget 1,4 --report report.html
      clo-bench evaluate --model resnet50 --defense lgs --attack patch --budget 5%
      clo-bench evaluate --model a.onnx --model b.onnx --board their-board
    """
    with shared_work() as progress:
        threshold = None if fail_under is None else parse_threshold(fail_under)
        report = clo.evaluate(**given(options), progress=progress)
    if as_json:
        print(json.dumps([asdict(row) for row in report.rows], indent=2))
    elif board := report.leaderboard:
        terminal.print_tables(board.tables_with(report.manifests), board.notes)
    elif len(report.models) > 1:
        terminal.print_tables([report.table], [LEGEND])
    else:
        terminal.print_rows(report.rows)
    notes = [*report.notes, f"Records are in {options['out']}."]
    notes += [f"The table is in {file}." for file in options["table"] or ()]
    if options["board"]:
        folder = options["board"].parent.parent if options["board"].is_file() else options["board"]
        command = shlex.join(["clo-bench", "leaderboard", str(folder), str(options["out"]), "--out", "board.html"])
        notes.append(f"`{command}` writes the page.")
    if options["report"]:
        notes.append(f"The page is in {options['report']}. Its examples are images of the data set.")
    for note in notes:
        terminal.say(note, stderr=as_json)
    if threshold is not None:
        passed, sentence = judge(report.rows, threshold)
        terminal.say(sentence, stderr=as_json)
        raise typer.Exit(0 if passed else 1)


def verify(
    folder: Annotated[Path, Argument(help="Check this results folder, which `evaluate` wrote.")],
    model: Annotated[list[str] | None, Option(help="Replay on these models. Name any file.py or .pt2 here.")] = None,
    dataset: Annotated[str | None, Option(help="Read the images from this data set, if they have moved.")] = None,
    defense: Annotated[list[str] | None, Option(help="Use this defense. A file.py must be named here.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Load --model's weights from this file or `train` folder.")] = None,
    only: Annotated[str | None, Option(help="Check only the evaluation whose key starts with this.")] = None,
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
            folder,
            model,
            dataset,
            defense=defense or None,
            checkpoint=checkpoint,
            only=only,
            device=device,
            progress=progress,
        )
    if as_json:
        print(json.dumps([asdict(verdict) for verdict in verdicts], indent=2))
    else:
        terminal.print_verdicts(verdicts)
    if any(verdict.problems for verdict in verdicts):
        raise typer.Exit(1)
    raise typer.Exit(3 if any(verdict.skipped for verdict in verdicts) else 0)
