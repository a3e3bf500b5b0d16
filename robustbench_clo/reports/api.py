"""`leaderboard`: gathers stored evaluations, ranks them and writes the files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

lazy import pandas as pd

from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.files import write_report
from robustbench_clo.core.outputs import OutputFolder
from robustbench_clo.core.types import PathLike, Progress, no_progress
from robustbench_clo.plotting.plots import export
from robustbench_clo.plugins.chains import listed
from robustbench_clo.reports.boards import LEGEND, boards
from robustbench_clo.reports.figure_sets import figure_sets
from robustbench_clo.reports.figures import figures as figures_of
from robustbench_clo.reports.gallery import MAX_EXAMPLES, has_images
from robustbench_clo.reports.latex import as_latex
from robustbench_clo.reports.options import Paths
from robustbench_clo.reports.page import as_html
from robustbench_clo.reports.ranking import rank
from robustbench_clo.reports.results import StoredEvaluation, find_evaluations, read_results
from robustbench_clo.reports.tables import Table, as_csv, as_frame, as_markdown, for_notebook

FORMATS = ".csv", ".md", ".tex", ".html"


@dataclass(frozen=True)
class Leaderboard:
    """The result of `leaderboard`. A notebook shows it as its tables."""

    rows: list[dict[str, Any]]
    """One row for each evaluation and budget, with the columns of the CSV file."""
    tables: list[Table]
    notes: list[str]

    def to_frame(self) -> pd.DataFrame:
        """Give the rows as a DataFrame.

        Returns:
            One row for each evaluation and budget, with the columns of the CSV file.

        Example:
            >>> board.to_frame().query("rank == 1")[["board", "name", "best_known_acc"]]
        """
        return as_frame(self.rows)

    def _repr_html_(self) -> str:
        return for_notebook(self.tables, self.notes)


def leaderboard(
    folders: Paths,
    out: Paths | None = None,
    *,
    figures: PathLike | None = None,
    gallery: int = 0,
    dataset: Any = None,
    progress: Progress = no_progress,
) -> Leaderboard:
    """Rank the evaluations in results folders, without loading a model or running any code of theirs.

    Args:
        folders: One results folder or several, which are searched to any depth.
        out: The files to write. Each one's ending sets its format: .csv, .md, .tex or .html.
        figures: A folder to write the figures to, as PNG and PDF.
        gallery: How many attacked images of each model the HTML page shows, up to 24.
        dataset: Where the gallery finds its images, if they have moved or were a Python object.
        progress: Called with the name of the current stage and the share of it that is done.

    Returns:
        The `rows` of the CSV file, the `tables` for reading, and the `notes` that go with them. `to_frame()` gives
        the rows as a DataFrame.

    Example:
        >>> import robustbench_clo as clo
        >>> trained = clo.train("mlp", "shapes", "my-model", steps=20)
        >>> report = clo.evaluate("my-model", "shapes", "standard:quick", budget=1, limit=4, out="runs")
        >>> board = clo.leaderboard("runs", out="leaderboard.md")
        >>> board.rows[0]["rank"]
        1
    """
    files = [Path(each).expanduser() for each in listed(out)]
    for file in files:
        if file.suffix.lower() not in FORMATS:
            raise CloBenchError(f"--out {file} must end in one of {', '.join(FORMATS)}.")
    if whole_number("gallery", gallery, 0, MAX_EXAMPLES) and not any(file.suffix.lower() == ".html" for file in files):
        raise CloBenchError("--gallery is part of the HTML page. Add --out leaderboard.html.")
    if not listed(folders):
        raise CloBenchError("Name at least one results folder.")
    writers = [(file.suffix.lower(), partial(write_report, file)) for file in files]
    figure_folder = (OutputFolder(figures, "--figures"), "") if figures else None
    return publish(find_evaluations(listed(folders)), writers, figure_folder, gallery, dataset, progress)


def publish(
    evaluations: Sequence[StoredEvaluation],
    files: Sequence[tuple[str, Callable[[bytes], None]]],
    figures: tuple[OutputFolder, str] | None,
    gallery: int,
    dataset: Any,
    progress: Progress,
) -> Leaderboard:
    """Rank the evaluations, and write the files and figures.

    `files` pairs each format's ending with a function that writes its bytes. `figures` is a folder, and a prefix for
    the names of the figures in it.
    """
    results, left_out = read_results(evaluations, progress)
    board_rows, notes = rank(results), [LEGEND, *left_out]
    if not board_rows[0].rank:
        notes.append("Nothing is ranked. A ranking needs `evaluate --attack standard`.")
    board = Leaderboard([board_row.flat for board_row in board_rows], boards(board_rows), notes)
    shown = figure_sets(board_rows)
    without = (curve.name for figure_set in shown for curve in figure_set.curves if not has_images(curve, dataset))
    for name in dict.fromkeys(without) if gallery else ():
        notes.append(f"{name} has no gallery, since it was scored on a Python object. Give that as `dataset`.")
    progress("Writing", 0)
    drawn = cache(lambda: [(figure_set, list(figures_of(figure_set))) for figure_set in shown])
    writers = {
        ".csv": lambda: as_csv(board.rows),
        ".md": lambda: as_markdown(board.tables, notes),
        ".tex": lambda: as_latex(board.tables, notes),
        ".html": lambda: as_html(board.tables, notes, drawn(), gallery, dataset),
    }
    for suffix, write in files:
        write(writers[suffix]())
    if figures:
        folder, prefix = figures
        named = {f"{prefix}{at}-{name}": figure for at, (_, each) in enumerate(drawn(), 1) for name, figure in each}
        folder.require_free(f"{name}.{form}" for name in named for form in ("png", "pdf"))
        folder.remove_ours(bool, f"{prefix}[0-9]*-*.p[nd][gf]")  # older figures would be mistaken for these
        for name, figure in named.items():
            export(figure, folder, name)
    return board
