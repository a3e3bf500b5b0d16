"""`leaderboard`: gathers stored evaluations, ranks them and writes the files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

lazy import pandas as pd

from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.files import write_report
from robustbench_clo.core.outputs import OutputFolder
from robustbench_clo.core.types import PathLike, Progress, no_progress
from robustbench_clo.plotting.plots import export
from robustbench_clo.plugins.chains import listed
from robustbench_clo.records.descriptions import Description
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.publishing import copy_compact, has_fixed_paths, has_taken_key, require_published
from robustbench_clo.records.store import Store
from robustbench_clo.reports.board_file import BoardFile
from robustbench_clo.reports.boards import LEGEND, NOT_RANKED, boards
from robustbench_clo.reports.describing import describe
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

    def tables_with(self, manifests: Sequence[Manifest]) -> list[Table]:
        """The boards of the threats that these evaluations faced, and the unranked rows if theirs are among them."""
        keys = {manifest.key for manifest in manifests}
        own = [row for row in self.rows if row["evaluation"] in keys]
        threats = {(row["threat"], row["n"]) for row in own}
        titles = {row["board"] for row in self.rows if row["board"] and (row["threat"], row["n"]) in threats}
        titles |= {row["board"] or NOT_RANKED for row in own}
        return [table for table in self.tables if table.title in titles]

    def _repr_html_(self) -> str:
        return for_notebook(self.tables, self.notes)


def leaderboard(
    folders: Paths,
    out: Paths | None = None,
    *,
    figures: PathLike | None = None,
    gallery: int = 0,
    dataset: Any = None,
    publish_to: PathLike | None = None,
    progress: Progress = no_progress,
) -> Leaderboard:
    """Rank the evaluations in results folders, without loading a model or running any code of theirs.

    Args:
        folders: One results folder or several, which are searched to any depth.
        out: The files to write. Each one's ending sets its format: .csv, .md, .tex or .html.
        figures: A folder to write the figures to, as PNG and PDF.
        gallery: How many attacked images of each model the HTML page shows, up to 24.
        dataset: Where the gallery finds its images, if they have moved or were a Python object.
        publish_to: A folder to add the evaluations to, as compact records without this machine's paths. The result is
            then the leaderboard of that folder, with the rows that it held before.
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
    evaluations, notes = find_evaluations(listed(folders)), list[str]()
    if publish_to:
        notes = _copy(evaluations, Store(publish_to), progress)
        evaluations = find_evaluations([publish_to])
    board = publish(evaluations, writers, figure_folder, gallery, dataset, progress)
    board.notes.extend(notes)
    return board


def _copy(evaluations: Sequence[StoredEvaluation], target: Store, progress: Progress) -> list[str]:
    """Add the finished and consistent evaluations to a board's folder, and return notes on the others."""
    require_published(target)
    results, notes = read_results(evaluations, progress)
    held = target.manifest_keys()
    evaluated = {(each.manifest.key, each.classifier): each for each in results}
    for done, result in enumerate(evaluated.values()):
        progress("Publishing", done / len(evaluated))
        store, manifest = result.store, result.manifest
        if has_taken_key(store, manifest, target):
            notes.append(
                f"Not published: {manifest.model} under {manifest.attack}. Another model in {target.root} has the "
                "same weights and code, and other outputs. Move what sets them apart into its code, and evaluate again."
            )
        elif target.manifest_path(manifest.key).exists():
            continue
        elif has_fixed_paths(store, manifest):
            notes.append(
                f"Not published: {manifest.model} under {manifest.attack}. Its options or its list of images name "
                "files by absolute paths. Evaluate it again with relative ones."
            )
        else:
            target.write_description(manifest.key, describe(manifest, result.description))
            copy_compact(store, manifest, target)
    if not target.manifest_keys():
        raise CloBenchError(notes[-1])
    return [*notes, f"{len(target.manifest_keys()) - len(held):,} evaluations were added to {target.root}."]


def publish(
    evaluations: Sequence[StoredEvaluation],
    files: Sequence[tuple[str, Callable[[bytes], None]]],
    figures: tuple[OutputFolder, str] | None,
    gallery: int,
    dataset: Any,
    progress: Progress,
    caveats: Sequence[str] = (),
) -> Leaderboard:
    """Rank the evaluations, and write the files and figures.

    `files` pairs each format's ending with a function that writes its bytes. `figures` is a folder, and a prefix for
    the names of the figures in it. A study's names for its models and its `caveats` are stored with the evaluations,
    so that later leaderboards have them too.
    """
    for store, manifest, from_study in evaluations:
        if from_study.name:
            store.write_description(manifest.key, from_study.updated(Description(caveats=list(caveats))))
    results, left_out = read_results(evaluations, progress)
    texts = list(map(BoardFile.read, dict.fromkeys(each.store.root for each in evaluations)))
    title = next((each.title for each in texts if each.title), "")
    board_rows, notes = rank(results), [LEGEND, *(note for each in texts for note in each.notes), *left_out]
    if not board_rows[0].rank:
        notes.append("Nothing is ranked. A ranking needs `evaluate --attack standard`.")
    board = Leaderboard([board_row.flat for board_row in board_rows], boards(board_rows), notes)
    shown = figure_sets(board_rows)
    without = (curve.name for figure_set in shown for curve in figure_set.curves if not has_images(curve, dataset))
    for name in dict.fromkeys(without) if gallery else ():
        notes.append(f"{name} has no gallery, since it was scored on a Python object. Give that as `dataset`.")
    progress("Writing", 0)
    writers = {
        ".csv": lambda: as_csv(board.rows),
        ".md": lambda: as_markdown(board.tables, notes),
        ".tex": lambda: as_latex(board.tables, notes),
        ".html": lambda: as_html(board_rows, shown, title, notes[1:], gallery, dataset),
    }
    for suffix, write in files:
        write(writers[suffix]())
    if figures:
        folder, prefix = figures
        named = {
            f"{prefix}{at}-{name}": figure for at, each in enumerate(shown, 1) for name, figure in figures_of(each)
        }
        folder.require_free(f"{name}.{form}" for name in named for form in ("png", "pdf"))
        folder.remove_ours(bool, f"{prefix}[0-9]*-*.p[nd][gf]")  # older figures would be mistaken for these
        for name, figure in named.items():
            export(figure, folder, name)
    return board
