"""The commands `ablate` and `leaderboard`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo.cli import terminal
from robustbench_clo.cli.shared import AsJson, Device, given, shared_work, user_errors
from robustbench_clo.core.options import DATASET_HELP
from robustbench_clo.evaluation.options import BUDGET_HELP, QUERIES_HELP

TABLES_SHOWN, ROWS_SHOWN = 10, 20
PUBLISH_HELP = "Add the results to the board in this folder, as compact records without the paths of this machine."
SET_HELP = "Set an axis of the study file's grid, as AXIS=VALUE. An axis that is set several times takes each value."


def ablate(
    study: Annotated[Path | None, Argument(help="Run this TOML study file instead of the four arms.")] = None,
    model: Annotated[str | None, Option(help="Train this model in each arm, given as for `train`.")] = None,
    dataset: Annotated[str | None, Option(help=DATASET_HELP)] = None,
    seeds: Annotated[int | None, Option(help="Train each arm with this many seeds.", show_default="3")] = None,
    defense: Annotated[list[str] | None, Option(help="Give two arms this defense.", show_default="prosis3d")] = None,
    curriculum: Annotated[str | None, Option(help="Give two arms this curriculum.", show_default="mi")] = None,
    pretrained: Annotated[bool | None, Option("--pretrained", help="Fine-tune timm's pretrained weights.")] = None,
    steps: Annotated[int | None, Option(help="Train each model for this many updates.", show_default="2000")] = None,
    batch_size: Annotated[int | None, Option(help="Use this many images in each update.", show_default="64")] = None,
    size: Annotated[int | None, Option(help="Set the side of the network's input.")] = None,
    train_limit: Annotated[int | None, Option(help="Use only this many training images.")] = None,
    attack: Annotated[
        list[str] | None, Option(help="Run this attack on each model.", show_default="npixel-random, standard:quick")
    ] = None,
    budget: Annotated[list[str] | None, Option(help=BUDGET_HELP, show_default="1, or 1%")] = None,
    queries: Annotated[int | None, Option(help=QUERIES_HELP, show_default="set by the attack")] = None,
    limit: Annotated[int | None, Option(help="Attack this many images.", show_default="100")] = None,
    settings: Annotated[list[str] | None, Option("--set", help=SET_HELP)] = None,
    out: Annotated[Path, Option(help="Store models, records and tables here. A second run resumes.")] = Path("runs"),
    dry_run: Annotated[bool, Option("--dry-run", help="Show how much work there is, without doing it.")] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Measure what a defense and a curriculum each add, or run a study file.

    Without a study file, it trains and attacks four arms: plain, with the curriculum, with the defense and with both.

    Examples:
      clo-bench ablate --model small-cnn --dataset cifar10 --dry-run
      clo-bench ablate --model small-cnn --dataset cifar10 --seeds 5 --out runs
      clo-bench ablate study.toml --set patch=8 --set patch=16
    """
    options = given(locals())
    arms = {name: value for name, value in options.items() if name not in ("study", "settings", "as_json")}
    shared = {name: arms.pop(name) for name in ("out", "dry_run", "device") if name in arms}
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
    folders: Annotated[list[Path], Argument(help="Search these folders and their subfolders for results.")],
    out: Annotated[list[Path] | None, Option(help="Write the table to this .csv, .md, .tex or .html file.")] = None,
    figures: Annotated[Path | None, Option(help="Save the figures in this folder, as PNG and PDF.")] = None,
    gallery: Annotated[int, Option(help="Show this many attacked images of each model on the HTML page.")] = 0,
    dataset: Annotated[str | None, Option(help="Read the gallery's images from here, if they have moved.")] = None,
    publish: Annotated[Path | None, Option(help=PUBLISH_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Rank stored evaluations by their accuracy under the `standard` attack.

    Examples:
      clo-bench leaderboard runs --out leaderboard.html --gallery 4
      clo-bench leaderboard runs more-runs --out table.tex --figures figures
      clo-bench leaderboard runs --publish my-board --out my-board/index.html
    """
    with user_errors(), terminal.progress_bar() as progress:
        board = clo.leaderboard(
            folders, out, figures=figures, gallery=gallery, dataset=dataset, publish_to=publish, progress=progress
        )
    if as_json:
        print(json.dumps(board.rows, indent=2))
    shown = [] if as_json else board.tables
    if sum(len(table.rows) for table in shown) > TABLES_SHOWN * ROWS_SHOWN:
        shown = [replace(table, rows=table.rows[:ROWS_SHOWN]) for table in shown[:TABLES_SHOWN]]
        board.notes.append(f"These are the first of {len(board.rows):,} rows. --out and --json have them all.")
    terminal.print_tables(shown, board.notes, stderr=as_json)
