"""The command line, which parses arguments, calls the public API and prints the results."""

import gc
from collections.abc import Callable
from inspect import getdoc
from typing import Annotated, Any, Literal
lazy from importlib.metadata import version

import typer

import robustbench_clo as clo
from robustbench_clo.cli import certifying, evaluating, reporting, terminal, training
from robustbench_clo.cli.shared import Command

Kind = Literal["models", "attacks", "defenses", "datasets", "measures", "zoo"]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"clo-bench {version('robustbench-clo')}")
        raise typer.Exit


def common_options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Measure how much accuracy an image classifier keeps when an attacker changes a few pixels or one patch.

    Examples:
      clo-bench evaluate --model resnet50 --attack npixel
      clo-bench certify --model vit_small_patch16_224 --budget 2
      clo-bench train --model small-cnn --dataset shapes --out shapes-model
    """


def list_names(kind: Annotated[Kind, typer.Argument(help="List the names of this kind.")]) -> None:
    """List the names that --model, --attack, --defense, --dataset or --curriculum take.

    Examples:
      clo-bench list attacks
      clo-bench list datasets
    """
    names = clo.available(kind)
    width = max(map(len, names), default=0)
    for name, summary in names.items():
        print(terminal.plain(f"{name:{width}}  {summary}".rstrip()))
    if not names:
        terminal.say(f"No {kind} are installed. docs/plugins.md shows how to write one.", stderr=True)


def _help_of(command: Callable[..., None]) -> dict[str, Any]:
    """Split a command's docstring into the text above its options and the examples below them."""
    summary, heading, examples = (getdoc(command) or "").partition("Examples:")
    return {"help": summary, "epilog": heading + examples}


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.callback(**_help_of(common_options))(common_options)
for command in (
    evaluating.evaluate,
    certifying.certify,
    evaluating.verify,
    training.train,
    certifying.export,
    reporting.ablate,
    reporting.leaderboard,
    training.inspect,
    training.draw,
):
    app.command(cls=Command, **_help_of(command))(command)
app.command("list", **_help_of(list_names))(list_names)


def main() -> None:
    # Imports create a million objects that live until the end, and each full garbage collection would scan them all.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    terminal.spell_out_missing_characters()
    app(prog_name="clo-bench")
