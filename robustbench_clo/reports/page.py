"""The leaderboard as one self-contained HTML file."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from robustbench_clo.plotting.plots import rendered
from robustbench_clo.reports.figure_sets import Curve, FigureSet
from robustbench_clo.reports.gallery import examples
from robustbench_clo.reports.rendering import render
from robustbench_clo.reports.tables import Cell, Table, number

MAX_CLASSES = 1000


def as_html(
    tables: Sequence[Table],
    notes: Sequence[str],
    figure_sets: Sequence[tuple[FigureSet, Sequence[tuple[str, Figure]]]],
    gallery: int,
    dataset: Any,
) -> bytes:
    """Render the page, with `gallery` attacked images for each classifier."""
    sections = [
        {
            "figure_set": figure_set,
            "figures": [(name, rendered(figure, "svg")) for name, figure in figures],
            "details": [
                (curve, _classes(curve), list(examples(curve, gallery, dataset)) if gallery else [])
                for curve in figure_set.curves
            ],
        }
        for figure_set, figures in figure_sets
    ]
    return render("leaderboard.html", tables=tables, notes=notes, sections=sections)


def _classes(curve: Curve) -> Table:
    """A table of each class's scores, with the lowest F1 under attack first."""
    clean, attacked = curve.focus.clean.classes, curve.focus.attacked.classes
    pairs = sorted(zip(clean, attacked, strict=True), key=lambda pair: pair[1].f1)
    rows = []
    for pair in pairs[:MAX_CLASSES]:
        cells = {"class": Cell(curve.class_name(pair[0].label)), "n": number(pair[0].n)}
        for state, scores in zip(("clean", "attacked"), pair, strict=True):
            shares = {"precision": scores.precision, "recall": scores.recall, "F1": scores.f1}
            cells |= {f"{name}, {state}": number(100 * share, ".1f") for name, share in shares.items()}
        rows.append(cells)
    return Table.of("", rows)
