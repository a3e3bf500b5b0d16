"""The command line: parses, calls the public API and prints."""

import gc
from enum import StrEnum
from typing import Annotated
lazy from importlib.metadata import version

import typer

import robustbench_clo as clo
from robustbench_clo.cli import evaluating, reporting, terminal, training
from robustbench_clo.cli.shared import Command

app = typer.Typer(help=clo.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    evaluating.evaluate,
    evaluating.verify,
    training.train,
    reporting.ablate,
    reporting.leaderboard,
    training.inspect,
    training.draw,
):
    app.command(cls=Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"clo-bench {version('robustbench-clo')}")
        raise typer.Exit


@app.callback()
def common_options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    # Imports make a million objects that live to the end. Full searches for garbage would go over them again and again.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    terminal.spell_out_missing_characters()
    app(prog_name="clo-bench")


class Kind(StrEnum):
    models = "models"
    attacks = "attacks"
    defenses = "defenses"
    datasets = "datasets"
    measures = "measures"


@app.command("list")
def list_names(kind: Annotated[Kind, typer.Argument(help="What to list.")]) -> None:
    """List the names that --model, --attack, --defense, --dataset or --curriculum take."""
    names = clo.available(kind.value)
    width = max(map(len, names), default=0)
    for name, summary in names.items():
        print(terminal.plain(f"{name:{width}}  {summary}".rstrip()))
    if not names:
        terminal.say(f"No {kind.value} are installed. docs/plugins.md shows how to write one.", stderr=True)
