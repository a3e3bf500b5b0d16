"""The leaderboard's figures. A classifier has the same colour in all figures of a set."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from robustbench_clo.plotting.curves import UNCONVERGED, mark_unconverged, plot_success
from robustbench_clo.plotting.plots import CLASSES_SHOWN, label, styled
from robustbench_clo.records.success import success_curve
from robustbench_clo.reports.figure_sets import FigureSet
from robustbench_clo.reports.results import Result

MARKERS = "osD^vP*X<>"


def figures(figure_set: FigureSet) -> Iterator[tuple[str, Figure]]:
    """Draw the figures of a set, each with its name."""
    yield "budgets", _budgets(figure_set)
    yield "queries", _queries(figure_set)
    yield "roc", _roc(figure_set)
    yield "classes", _classes(figure_set)
    if any(curve.focus.manifest.history for curve in figure_set.curves):
        yield "training", _training(figure_set)


@styled
def _budgets(figure_set: FigureSet) -> Figure:
    titles = "Best known accuracy; dashed, certified", "δ, accuracy lost", "β, share kept"
    figure, panels = _with_legend(figure_set, *titles)
    budgets = {result.pixels: str(result.row.budget) for curve in figure_set.curves for result in curve.results}
    for number, curve in enumerate(figure_set.curves):
        for panel, share in zip(panels, ("attack_acc", "delta", "beta"), strict=True):
            pairs = zip(curve.results, curve.rows, strict=True)
            if known := [(result, row) for result, row in pairs if getattr(row, share) is not None]:
                values = np.array([getattr(row, share) for _, row in known])
                ends = np.array([getattr(row, f"{share}_ci") for _, row in known]).T
                # Each curve is shifted sideways a little, so that equal values do not hide each other.
                offset = 1.025 ** (number - len(figure_set.curves) / 2)
                positions = np.array([result.pixels for result, _ in known]) * offset
                panel.errorbar(positions, values, abs(ends - values), elinewidth=0.6, **_style(number))
                sign = "≥" if share == "delta" else "≤"
                mark_unconverged(panel, positions, values, [row for _, row in known], sign, f"C{number}")
                if share == "attack_acc" and known[0][1].certified_acc is not None:
                    proven = np.array([row.certified_acc for _, row in known], float)
                    panel.plot(positions, proven, linestyle="--", fillstyle="none", **_style(number))
    for panel in panels:
        unit = "pixels" if figure_set.curves[0].focus.row.threat == "pixels" else "patch"
        panel.set(xscale="log", xlabel=unit, ylim=(-0.02, 1.02), xlim=(min(budgets) / 1.3, max(budgets) * 1.3))
        panel.set_xticks(list(budgets), list(budgets.values()))
        panel.minorticks_off()
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


@styled
def _queries(figure_set: FigureSet) -> Figure:
    """Plot success against queries at the smallest common budget, where earlier ones give the least head start."""
    pixels = max(curve.results[0].pixels for curve in figure_set.curves)
    results = [min(curve.results, key=lambda each: abs(each.pixels - pixels)) for curve in figure_set.curves]
    figure, [panel] = _with_legend(figure_set, f"Success against queries at {_budgets_of(results)}")
    for number, result in enumerate(results):
        plot_success(panel, success_curve(result.row, result.found_at), result.row, color=f"C{number}")
    return figure


@styled
def _roc(figure_set: FigureSet) -> Figure:
    figure, panels = _with_legend(
        figure_set, "ROC, clean", f"ROC at {_focus_budget(figure_set)}, where each attack stopped"
    )
    for panel, state in zip(panels, ("clean", "attacked"), strict=True):
        for number, curve in enumerate(figure_set.curves):
            metrics, bound = getattr(curve.focus, state), "≤" * (state == "attacked" and not curve.focus.row.converged)
            panel.plot(*metrics.roc, color=f"C{number}", label=f"{bound}{metrics.auc:.3f}")
        panel.set(xlabel="false positive rate", ylabel="true positive rate")
        panel.legend(title="AUC, micro-averaged", loc="lower right", ncols=2, fontsize=8, title_fontsize=8)
    return figure


@styled
def _classes(figure_set: FigureSet) -> Figure:
    """Plot each class's recall. With many classes, only those on which the first classifier does worst under attack."""
    first = figure_set.curves[0]
    count = len(first.focus.attacked.classes)
    shown = sorted(np.argsort([each.recall for each in first.focus.attacked.classes], stable=True)[:CLASSES_SHOWN])
    labels = [first.focus.attacked.classes[at].label for at in shown]
    titles = "Recall, clean", f"Recall, attacked at {_focus_budget(figure_set)}"
    figure, panels = _with_legend(figure_set, *titles, height=max(3.4, 1 + len(shown) / 4))
    names = [first.class_name(each) for each in labels]
    for panel, state in zip(panels, ("clean", "attacked"), strict=True):
        for number, curve in enumerate(figure_set.curves):
            # By name, since models may number their classes differently.
            recalls = {curve.class_name(each.label): each.recall for each in getattr(curve.focus, state).classes}
            positions = np.arange(len(names)) + 0.6 * ((number + 0.5) / len(figure_set.curves) - 0.5)
            values = [recalls.get(name, np.nan) for name in names]
            panel.plot(values, positions, linestyle="", **_style(number))
            if state == "attacked":
                mark_unconverged(panel, values, positions, [curve.focus.row] * len(names), "≤", f"C{number}")
        panel.set_yticks(range(len(names)), [label(name, 24) for name in names])
        panel.set_yticks(np.arange(len(names)) + 0.5, minor=True)
        panel.grid(axis="y", which="minor", linewidth=0.4)
        panel.set(xlim=(-0.03, 1.03), ylim=(len(names) - 0.5, -0.5))
        panel.set_xlabel(f"the {len(names)} weakest of {count:,} classes" * (count > len(names)))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


@styled
def _training(figure_set: FigureSet) -> Figure:
    figure, panels = _with_legend(figure_set, "Training loss", "Validation accuracy", marked=False)
    for panel, name in zip(panels, ("loss", "validation_accuracy"), strict=True):
        for number, curve in enumerate(figure_set.curves):
            history = curve.focus.manifest.history
            panel.plot([point.step for point in history], [getattr(point, name) for point in history], **_style(number))
        panel.set_xlabel("step")
    panels[1].yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    return figure


def _with_legend(figure_set: FigureSet, *titles: str, height: float = 3.8, marked: bool = True) -> tuple[Figure, Any]:
    figure = Figure((11, height + 0.2 * -(-len(figure_set.curves) // 2)), layout="constrained")
    figure.suptitle(label(figure_set.title, 130))
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, fontsize=10)
    handles = [Line2D([], [], **_style(number)) for number in range(len(figure_set.curves))]
    names = [" " + label(curve.name, 80) for curve in figure_set.curves]  # a leading underscore would hide it
    legend = figure.legend(handles, names, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    if marked and not all(row.converged for curve in figure_set.curves for row in curve.rows):
        legend.set_title(UNCONVERGED, FontProperties(size=8))
    return figure, panels


def _focus_budget(figure_set: FigureSet) -> str:
    return _budgets_of([curve.focus for curve in figure_set.curves])


def _budgets_of(results: Sequence[Result]) -> str:
    budgets = {result.pixels: str(result.row.budget) for result in results}
    return " or ".join(budgets.values()) + " px" * (results[0].row.threat == "pixels")


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number}", "marker": MARKERS[number], "markersize": 4}
