"""The plots of a leaderboard. A plot that would be empty, or would show only zeros, is left out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from robustbench_clo.plotting.curves import mark_unconverged, plot_success
from robustbench_clo.plotting.palette import color_of, style_of
from robustbench_clo.plotting.plots import CLASSES_SHOWN, label
from robustbench_clo.records.success import success_curve
from robustbench_clo.reports.figure_sets import Curve
from robustbench_clo.reports.results import Result

HEIGHT = 3.6


@dataclass(frozen=True)
class Panel:
    figure: str
    """The name of the exported figure that it is a part of."""
    title: str
    draw: Callable[[Any], None]
    height: float = HEIGHT


def panels_of(curves: Sequence[Curve]) -> Iterator[Panel]:
    rows = [row for curve in curves for row in curve.rows]
    dashed = "; dashed, certified" * any(row.certified_acc for row in rows)
    if any(row.clean_acc for row in rows):
        yield Panel("budgets", f"Best known accuracy{dashed}", partial(_budgets, curves, "attack_acc"))
    for share, title in (("delta", "δ, accuracy lost"), ("beta", "β, share kept")):
        if any(getattr(row, share) for row in rows):
            yield Panel("budgets", title, partial(_budgets, curves, share))
    # At the smallest common budget, where earlier ones give the least head start.
    pixels = max(curve.results[0].pixels for curve in curves)
    results = [min(curve.results, key=lambda each: abs(each.pixels - pixels)) for curve in curves]
    if any(result.row.success_rate for result in results):
        yield Panel("queries", f"Success against queries at {_budgets_of(results)}", partial(_queries, curves, results))
    focus = _budgets_of([curve.focus for curve in curves])
    yield Panel("roc", "ROC, clean", partial(_roc, curves, "clean"))
    yield Panel("roc", f"ROC at {focus}, where each attack stopped", partial(_roc, curves, "attacked"))
    height = max(HEIGHT, 1 + min(CLASSES_SHOWN, len(curves[0].focus.clean.labels)) / 4)
    for state, title in (("clean", "Recall, clean"), ("attacked", f"Recall, attacked at {focus}")):
        if any(getattr(curve.focus, state).recall.any() for curve in curves):
            yield Panel("classes", title, partial(_classes, curves, state), height)
    for name, title in (("loss", "Training loss"), ("validation_accuracy", "Validation accuracy")):
        if trained := [curve for curve in curves if len(_history(curve, name)) > 1]:
            yield Panel("training", title, partial(_training, trained, name))


def _budgets(curves: Sequence[Curve], share: str, panel: Any) -> None:
    """The budgets are evenly spaced. Accuracy starts from the clean images, so that one budget also gives a line."""
    sides = {result.pixels: result.row.side for curve in curves for result in curve.results}
    places = {pixels: at for at, pixels in enumerate(sorted(sides), 1)}
    for number, curve in enumerate(curves):
        # Each curve is shifted sideways a little, so that equal values do not hide each other.
        offset, style = min(0.5, 0.09 * len(curves)) * ((number + 0.5) / len(curves) - 0.5), style_of(curve.style)
        pairs = zip(curve.results, curve.rows, strict=True)
        if not (
            known := [(places[each.pixels] + offset, row) for each, row in pairs if getattr(row, share) is not None]
        ):
            continue
        positions, rows = zip(*known, strict=True)
        values = np.array([getattr(row, share) for row in rows])
        ends = np.array([getattr(row, f"{share}_ci") for row in rows]).T
        panel.errorbar(positions, values, abs(ends - values), elinewidth=0.6, **style)
        mark_unconverged(panel, positions, values, rows, "≥" if share == "delta" else "≤", style["color"])
        if share == "attack_acc":
            panel.plot([offset, positions[0]], [rows[0].clean_acc, values[0]], **style)
            proven = np.array([row.certified_acc for row in rows], float)
            panel.plot(positions, proven, linestyle="--", fillstyle="none", **style)
    ticks = {0: "clean"} if share == "attack_acc" else {}
    ticks |= {at: f"{sides[pixels]}×{sides[pixels]}" if sides[pixels] else str(pixels) for pixels, at in places.items()}
    panel.set_xticks(list(ticks), list(ticks.values()), rotation=90 * (len(ticks) > 12))
    unit = "patch" if any(sides.values()) else "pixels"
    panel.set(xlabel=unit, ylim=(-0.04, 1.04), xlim=(min(ticks) - 0.45, max(ticks) + 0.45))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def _queries(curves: Sequence[Curve], results: Sequence[Result], panel: Any) -> None:
    for curve, result in zip(curves, results, strict=True):
        plot_success(panel, success_curve(result.row, result.found_at), result.row, color=color_of(curve.style))


def _roc(curves: Sequence[Curve], state: str, panel: Any) -> None:
    for curve in curves:
        metrics, bound = getattr(curve.focus, state), "≤" * (state == "attacked" and not curve.focus.row.converged)
        panel.plot(*metrics.roc, color=color_of(curve.style), label=f"{bound}{metrics.auc:.3f}")
    panel.set(xlabel="false positive rate", ylabel="true positive rate")
    panel.legend(title="AUC, micro-averaged", loc="lower right", ncols=2, fontsize=8, title_fontsize=8)


def _classes(curves: Sequence[Curve], state: str, panel: Any) -> None:
    """Plot each class's recall. With many classes, only those on which the first classifier does worst under attack."""
    first = curves[0].focus.attacked
    shown = sorted(np.argsort(first.recall, stable=True)[:CLASSES_SHOWN])
    names = [curves[0].class_name(int(each)) for each in first.labels[shown]]
    for number, curve in enumerate(curves):
        # By name, since models may number their classes differently.
        recalls = {curve.class_name(each.label): each.recall for each in getattr(curve.focus, state).classes}
        positions = np.arange(len(names)) + 0.6 * ((number + 0.5) / len(curves) - 0.5)
        values = [recalls.get(name, np.nan) for name in names]
        panel.plot(values, positions, linestyle="", **style_of(curve.style))
        if state == "attacked":
            mark_unconverged(panel, values, positions, [curve.focus.row] * len(names), "≤", color_of(curve.style))
    panel.set_yticks(range(len(names)), [label(name, 24) for name in names])
    panel.set_yticks(np.arange(len(names)) + 0.5, minor=True)
    panel.grid(axis="y", which="minor", linewidth=0.4)
    panel.set(xlim=(-0.07, 1.03), ylim=(len(names) - 0.5, -0.5))
    panel.set_xlabel(f"the {len(names)} weakest of {len(first.labels):,} classes" * (len(first.labels) > len(names)))
    panel.xaxis.set_major_formatter(PercentFormatter(1))


def _training(curves: Sequence[Curve], name: str, panel: Any) -> None:
    for curve in curves:
        panel.plot(*zip(*_history(curve, name), strict=True), **style_of(curve.style))
    panel.set_xlabel("step")
    if name == "validation_accuracy":
        panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))


def _history(curve: Curve, name: str) -> list[tuple[int, float]]:
    return [
        (point.step, value) for point in curve.focus.manifest.history if (value := getattr(point, name)) is not None
    ]


def _budgets_of(results: Sequence[Result]) -> str:
    budgets = {result.pixels: str(result.row.budget) for result in results}
    return " or ".join(budgets.values()) + " px" * (results[0].row.threat == "pixels")
