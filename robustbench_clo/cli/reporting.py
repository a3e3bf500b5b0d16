"""`ablate` and `leaderboard`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo.cli import terminal
from robustbench_clo.cli.shared import AsJson, Device, given, shared_work, user_errors
from robustbench_clo.core.options import DATASET_HELP

TABLES_SHOWN, ROWS_SHOWN = 10, 20


def ablate(
    study: Annotated[Path | None, Argument(help="A study file in TOML, in place of the four arms.")] = None,
    model: Annotated[str | None, Option(help="As for `train`.")] = None,
    dataset: Annotated[str | None, Option(help=DATASET_HELP)] = None,
    seeds: Annotated[int | None, Option(help="Training runs of each arm.", show_default="3")] = None,
    defense: Annotated[list[str] | None, Option(help="The volumizer arms' defense.", show_default="prosis3d")] = None,
    curriculum: Annotated[str | None, Option(help="The curriculum arms' measure.", show_default="mi")] = None,
    pretrained: Annotated[bool | None, Option("--pretrained", help="Fine-tune timm's weights.")] = None,
    steps: Annotated[int | None, Option(help="Updates of each run.", show_default="2000")] = None,
    batch_size: Annotated[int | None, Option(show_default="64")] = None,
    size: Annotated[int | None, Option(help="As for `train`.")] = None,
    train_limit: Annotated[int | None, Option(help="Use only this many training images.")] = None,
    attack: Annotated[
        list[str] | None, Option(help="Repeatable.", show_default="npixel-random, standard:quick")
    ] = None,
    budget: Annotated[list[str] | None, Option(help="As for `evaluate`.", show_default="1, or 1%")] = None,
    queries: Annotated[int | None, Option(help="Passes per image and budget.", show_default="the attack's")] = None,
    limit: Annotated[int | None, Option(help="Attack this many images.", show_default="100")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="AXIS=VALUE for the study's grid. Repeat an axis for several values.")
    ] = None,
    out: Annotated[Path, Option(help="Models, records and tables. Running a command again resumes it.")] = Path("runs"),
    dry_run: Annotated[bool, Option("--dry-run", help="Show the size of the work, and do none.")] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Measure what a volumizer and a curriculum each add, over seeds, or run the grid of a study file."""
    shared: dict[str, Any] = {"out": out, "dry_run": dry_run, "device": device}
    arms = given(locals())
    arms = {
        name: value for name, value in arms.items() if name not in (*shared, "shared", "study", "settings", "as_json")
    }
    with shared_work() as progress:
        if study and arms:
            raise clo.CloBenchError(f"--{next(iter(arms)).replace('_', '-')} is for the four arms. Put it in {study}.")
        if study:
            findings = clo.study(study, settings=_axes(settings or []), **shared, progress=progress)
        elif model and dataset and not settings:
            findings = clo.ablate(**arms, **shared, progress=progress)
        else:
            raise clo.CloBenchError("Give --model and --dataset, or a study file. --set is for a study file.")
    if as_json:
        parts = {name: [asdict(each) for each in getattr(findings, name)] for name in ("measurements", "effects")}
        print(json.dumps(parts | {"notes": findings.notes}, indent=2))
    else:
        terminal.print_tables(findings.tables, findings.notes)


def _axes(settings: list[str]) -> dict[str, Any]:
    axes: dict[str, list[str]] = {}
    for setting in settings:
        axis, equals, value = setting.partition("=")
        if not equals:
            raise clo.CloBenchError(f"--set {setting} has no value. Write AXIS=VALUE.")
        axes.setdefault(axis.strip(), []).append(value)
    return axes


def leaderboard(
    folders: Annotated[list[Path], Argument(help="Results folders, which are searched to any depth.")],
    out: Annotated[list[Path] | None, Option(help="A .csv, .md, .tex or .html file to write. Repeatable.")] = None,
    figures: Annotated[Path | None, Option(help="A folder for the figures, as PNG and PDF.")] = None,
    gallery: Annotated[int, Option(help="Attacked images of each model on the HTML page.")] = 0,
    dataset: Annotated[str | None, Option(help="The gallery's data set, if it has moved.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank stored evaluations by their accuracy under `standard`."""
    with user_errors(), terminal.progress_bar() as progress:
        board = clo.leaderboard(folders, out, figures=figures, gallery=gallery, dataset=dataset, progress=progress)
    if as_json:
        print(json.dumps(board.rows, indent=2))
    shown = [] if as_json else board.tables
    if sum(len(table.rows) for table in shown) > TABLES_SHOWN * ROWS_SHOWN:
        shown = [replace(table, rows=table.rows[:ROWS_SHOWN]) for table in shown[:TABLES_SHOWN]]
        board.notes.append(f"These are the first of {len(board.rows):,} rows. --out and --json have them all.")
    terminal.print_tables(shown, board.notes, stderr=as_json)
