"""Prints tables, progress and messages. Text from users is never interpreted as markup or control codes."""

import codecs
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from robustbench_clo.core.intervals import Interval, percent
from robustbench_clo.core.text import printable
lazy from robustbench_clo.evaluation.verification import Verdict
lazy from robustbench_clo.models.folder import ModelConfig
lazy from robustbench_clo.records.scores import Row
lazy from robustbench_clo.records.wording import attack_text
lazy from robustbench_clo.reports import tables
lazy from robustbench_clo.training.inspection import Inspection

PROBLEMS_SHOWN = 10
SPELLINGS = {"δ": "delta", "β": "beta", "ω": "omega", "≤": "<=", "≥": ">=", "→": "->", "×": "x", "…": "..."}
SPELLINGS |= dict.fromkeys("–−", "-")
WIDEST_TABLE, WIDEST_COLUMN, INTERVAL_WIDTH = 160, 30, 12


def spell_out_missing_characters() -> None:
    """Print δ as delta, and so on, if the output's encoding lacks them, as on Windows when it goes to a file."""

    def spell(error: Any) -> tuple[str, int]:
        missing = error.object[error.start : error.end]
        return "".join(SPELLINGS.get(char) or ascii(char)[1:-1] for char in missing), error.end

    codecs.register_error("clo-bench", spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="clo-bench")


def plain(text: str) -> Text:
    """Make text safe to print, by escaping its control codes and ignoring its markup."""
    return Text(printable(text))


def say(text: str, stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text), soft_wrap=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Show progress as a bar on a terminal, or as a line for every tenth of the work in a log."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=1.0001)  # reaching the total would stop the clock after one stage
        logged: set[tuple[str, int]] = set()

        def update(stage: str, share: float) -> None:
            bar.update(task, description=plain(stage).plain, completed=share)
            if not console.is_terminal and share >= 0.1 and (step := (stage, int(share * 10))) not in logged:
                logged.add(step)
                say(f"{stage}: {share:.0%}", stderr=True)

        yield update


def print_rows(rows: Sequence[Row]) -> None:
    """Print the rows of an evaluation, with one table for each attack."""
    for (_, queries), group in groupby(rows, lambda row: (row.attack, row.queries)):
        part = list(group)
        first = part[0]
        defended = f" with {first.defense}" if first.defense else ""
        print()
        say(f"{first.model}{defended} on {first.dataset}: {first.n} images, {first.n_correct} right when clean")
        say(f"{attack_text(first)}, up to {queries:,} passes per image and budget")
        lines = list(map(_cells, part))
        titles = [title for title in lines[0] if any(line[title] for line in lines)]
        table = _table(*titles)
        for line in lines:
            table.add_row(*(line[title] for title in titles))
        _print(table, WIDEST_TABLE)
        passes, seconds = sum(row.passes for row in part), sum(row.seconds for row in part)
        say(f"Percent, with 95% Wilson intervals. {passes:,} passes in {seconds:,.0f} s.")


def _cells(row: Row) -> dict[str, Text | str]:
    """A row's cells by their titles. Those that do not apply to it are empty."""
    below, above = ("", "") if row.converged else ("≤", "≥")
    budget = f"{row.budget} ({row.side}×{row.side})" if str(row.budget).endswith("%") else str(row.budget)
    target = f"target {row.target}" if isinstance(row.target, int) else "target reached"
    reached = _share(row.target_success, row.target_success_ci, "≥" * (row.setting == "adaptive"))
    return {
        "N" if row.threat == "pixels" else "patch": budget,
        "clean accuracy": _share(row.clean_acc, row.clean_acc_ci),
        "attack accuracy": _share(row.attack_acc, row.attack_acc_ci, below),
        "certified": "" if row.certified_acc is None else _share(row.certified_acc, row.certified_acc_ci),
        "δ": _share(row.delta, row.delta_ci, above),
        "β": _share(row.beta, row.beta_ci, below),
        target: "" if row.target is None else reached,
        "success\nrate": "" if row.success_rate is None else f"{above}{100 * row.success_rate:.1f}",
        # No search shrinks an edit that succeeds, so even one that has converged gives only a bound.
        "median\npixels": "" if row.median_pixels is None else f"≤{row.median_pixels:,g}",
    }


def print_training(config: ModelConfig) -> None:
    table = _table("step", "loss", "accuracy", "validation loss", "validation accuracy")
    for point in config.history[::-4][::-1]:
        values = point.loss, point.accuracy, point.validation_loss, point.validation_accuracy
        forms = ".3f", ".1%", ".3f", ".1%"
        cells = ("" if value is None else format(value, form) for value, form in zip(values, forms, strict=True))
        table.add_row(f"{point.step:,}", *cells)
    if config.history:
        _print(table)
    else:
        say("The network is as it was. Give --steps or --epochs to train it too.")
    for check in config.checks:
        omegas = f"ω = {check.omega:.3f} ({check.omega_training:.3f} on its batches)"
        say(f"Step {check.step:,}, {check.measure}: {omegas}, {check.verdict}.")
    if config.checks and (last := config.checks[-1]).verdict == "terminate":
        say(f"From step {last.step:,} on, the images were shuffled. checks=0 keeps a curriculum throughout.")
    names, (height, width) = config.class_names, config.network_size or config.preprocessing["input_size"][1:]
    say(f"{len(names):,} classes: {', '.join(names[:10])}{', …' * (len(names) > 10)}")
    say("Images: " + ", ".join(f"{count:,} for {use}" for use, count in config.images.items()) + ".")
    network = f"{config.architecture} at {height}×{width}{' with a small stem' * config.small_stem}"
    network += f", behind {config.defenses}" if config.defense else ""
    say(f"{network}, curriculum {config.curriculum['name']}, trained in {config.seconds:,.0f} s.")
    if config.test_accuracy is not None:
        say(f"Accuracy on the {config.split or 'held-out'} split: {config.test_accuracy:.2%}.")


def print_inspection(inspection: Inspection) -> None:
    say(f"{inspection.measure} on {inspection.dataset}")
    table = _table("class", "images", "mean", "std", "min", "25%", "median", "75%", "max")
    for spread in inspection.spreads:
        numbers = (f"{value:.4g}" for value in (spread.mean, spread.std, *spread.quantiles))
        table.add_row(plain("(all)" if spread.name is None else spread.name), f"{spread.n:,}", *numbers)
    _print(table)


def print_tables(shown: Sequence[tables.Table], notes: Sequence[str], stderr: bool = False) -> None:
    for each in shown:
        table = _table()
        for title, numeric in zip(each.header, each.numeric, strict=True):
            table.add_column(plain(title), justify="right" if numeric else "left", overflow="fold")
        for row in each.rows:
            table.add_row(*(plain(cell.text).append(f"\n{cell.aside}" * bool(cell.aside), "dim") for cell in row))
        print()
        say(each.title)
        # The table is made wide enough that only names and headings wrap.
        widths = (max(len(cell.text) for cell in column) for column in zip(*each.rows, strict=True))
        _print(table, sum(min(WIDEST_COLUMN, max(width, INTERVAL_WIDTH)) + 2 for width in widths))
    for note in notes:
        say(note, stderr)


def _table(*titles: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, justify="right")
    return table


def _print(table: Table, width: int = 110) -> None:
    Console(width=max(width, Console().width)).print(table)  # a narrow window must not cut digits


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    for verdict in verdicts:
        what = f"{verdict.model} on {verdict.dataset}, {verdict.attack} ({verdict.evaluation[:8]})"
        if verdict.skipped and not verdict.problems:
            say(f"SKIPPED {what}: made with another model, defense or data set, so it is not verified")
        elif not verdict.problems:
            say(f"ok      {what}: {verdict.records:,} records replayed, {verdict.successes:,} of them successes")
        else:
            say(f"FAILED  {what}")
            for problem in verdict.problems[:PROBLEMS_SHOWN]:
                say(f"        {problem}")
            if len(verdict.problems) > PROBLEMS_SHOWN:
                say(f"        and {len(verdict.problems) - PROBLEMS_SHOWN:,} more")
        if verdict.unchecked and not verdict.problems:
            say(f"        unchecked: {'; '.join(verdict.unchecked)}")


def _share(value: float | None, interval: Interval | None, bound: str = "") -> Text:
    """Format a share as a percentage with its interval. `bound` is ≤ or ≥ if the value is only a bound."""
    if value is None or interval is None:
        return Text("undefined")
    text, aside = percent(value, interval)
    return Text.assemble(f"{bound}{text} ", (aside.rjust(11), "dim"))
