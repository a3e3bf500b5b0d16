"""Options and error handling that the commands share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer
from typer import Option

import robustbench_clo as clo
from robustbench_clo import terminal
from robustbench_clo.errors import WorkerLost
from robustbench_clo.protocols import Progress

DATASET_HELP = "A known name, a folder of class folders or parquet files, or a CSV."
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda if present")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@contextmanager
def user_errors() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # or twenty lines of retries bury the cause
    try:
        with redirect_stdout(sys.stderr):  # whatever a user's model prints must not break --json
            yield
    except clo.CloBenchError as error:
        terminal.say(f"Error: {error}", stderr=True)
        raise typer.Exit(2) from error
    except KeyboardInterrupt:
        terminal.say("Interrupted. Run the same command to go on from the work that was last saved.", stderr=True)
        raise typer.Exit(130) from None


@contextmanager
def shared_work() -> Iterator[Progress]:
    """For commands that `torchrun` may start several times. Only the first worker goes on to print."""
    with user_errors(), clo.workers() as team:
        if team.leads:
            with terminal.progress_bar() as progress:
                yield progress
        else:
            try:
                yield lambda stage, share: None
            except WorkerLost:
                raise typer.Exit(2) from None  # the one that stopped has said why
    if not team.leads:
        raise typer.Exit
