"""Options and error handling that the commands share."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperOption

import robustbench_clo as clo
from robustbench_clo.cli import terminal
from robustbench_clo.core.errors import WorkerLost
from robustbench_clo.core.options import Options, declared
from robustbench_clo.core.types import Progress, no_progress

Device = Annotated[str | None, Option(help="Run on this device: cpu, cuda or cuda:N.", show_default="cuda if present")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON. Everything else goes to stderr.")]


class Command(TyperCommand):
    """A command whose help says which options can be repeated, and which refuses two values for any other."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for option in self.params:
            if isinstance(option, TyperOption) and option.multiple:
                option.help = f"{option.help} This option can be repeated."

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser keeps only an option's last value, so it is given ever longer prefixes of the arguments.
        first: dict[str | None, object] = {}
        for length in range(1, len(args) + 1):
            values: dict[Any, Any] = {}
            with suppress(typer.TyperException):  # the arguments end within an option, or are wrong and reported below
                values = self.make_parser(ctx).parse_args(args[:length])[0]
            for option in self.params:
                value = values.get(option.name)
                is_single = option.param_type_name == "option" and not option.multiple
                if is_single and value is not None and first.setdefault(option.name, value) != value:
                    ctx.fail(f"{option.opts[0]} takes one value, but got two. Keep one, or run a command for each.")
        return super().parse_args(ctx, args)


@contextmanager
def user_errors() -> Iterator[None]:
    """Print a user's mistake or an interruption as one message, and exit with status 2 or 130."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its warnings about retries would bury the cause
    try:
        # Whatever a user's model prints must not break --json.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: terminal.say(f"Warning: {message}", stderr=True)
            yield
    except clo.CloBenchError as error:
        terminal.say(f"Error: {error}", stderr=True)
        raise typer.Exit(2) from error
    except KeyboardInterrupt:
        terminal.say("Interrupted. Run the same command to go on from the work that was last saved.", stderr=True)
        raise typer.Exit(130) from None


@contextmanager
def shared_work() -> Iterator[Progress]:
    """Run a command's work on all of `torchrun`'s workers, with a progress bar.

    Only the first worker continues after the block, to print the results.
    """
    with user_errors(), clo.workers() as workers:
        if workers.leads:
            with terminal.progress_bar() as progress:
                yield progress
        else:
            try:
                yield no_progress
            except WorkerLost:
                raise typer.Exit(2) from None  # the worker that stopped has printed the reason
    if not workers.leads:
        raise typer.Exit


def with_options(kind: type[Options], **defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add a dataclass's options to a command, which receives them as `**options`. They precede its own options."""

    def decorate(command: Any) -> Any:
        parameters = [
            Parameter(
                each.name,
                Parameter.KEYWORD_ONLY,
                default=defaults.get(each.name, each.default),
                annotation=_annotation(each, option),
            )
            for each, option in declared(kind)
            if option.text is not None
        ]
        parameters += [each for each in signature(command).parameters.values() if each.kind is each.KEYWORD_ONLY]
        command.__signature__ = Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _annotation(parameter: Parameter, option: Any) -> Any:
    flags = option.flags or [f"--{parameter.name.replace('_', '-')}"] * (parameter.default is False)
    return Annotated[option.text, Option(*flags, help=option.help, show_default=option.default or True)]


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that the user did not give, so that the API's defaults apply."""
    return {name: value for name, value in options.items() if value not in (None, [])}
