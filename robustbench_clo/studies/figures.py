"""Figures of a study's effects and training curves."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from robustbench_clo.models.folder import HistoryPoint
from robustbench_clo.plotting.plots import label, styled
from robustbench_clo.studies.effects import NO_EFFECT, UNCONVERGED, Effect
from robustbench_clo.studies.measuring import validated
from robustbench_clo.studies.running import RunResult

MAX_EFFECTS, MAX_PANELS, MAX_CURVES = 120, 8, 10
COLORS = {"higher": "C0", "lower": "C3", NO_EFFECT: "C2", "within noise": "black", "no verdict": "darkgrey"}


@styled
def effects_figure(title: str, effects: Sequence[Effect]) -> Figure | None:
    """A forest plot of the effects, or None if none has a value."""
    known = [(effect, effect.mean) for effect in effects if effect.mean is not None]
    if not (shown := sorted(known, key=lambda pair: pair[0].metric)[:MAX_EFFECTS]):
        return None
    figure = Figure((10, 1.4 + 0.22 * len(shown)), layout="constrained")
    figure.suptitle(label(title, 110))
    panel = figure.subplots()
    panel.axvline(0, color="black", linewidth=0.8)
    for y, (effect, mean) in enumerate(shown):
        radius = 0 if effect.high is None else effect.high - mean
        color, face = COLORS[effect.verdict], "white" if effect.reason == UNCONVERGED else None
        panel.errorbar(100 * mean, y, xerr=100 * radius, fmt="o", color=color, markerfacecolor=face, markersize=4)
    names = [f"{label(effect.metric, 45)}: {label(effect.contrast, 45)}" for effect, _ in shown]
    panel.set_yticks(range(len(shown)), names, fontsize=8)
    hollow = f".\nHollow: {UNCONVERGED}" * any(effect.reason == UNCONVERGED for effect, _ in shown)
    panel.set_xlabel(
        f"points, with 95% intervals.\nBlue: higher. Red: lower. Green: within 2 points. Grey: no verdict{hollow}"
    )
    panel.set_ylim(len(shown), -1)
    return figure


@styled
def training_figure(title: str, results: Sequence[RunResult]) -> Figure | None:
    """Each arm's validation accuracy, averaged over seeds, with a panel for each data set."""
    curves: dict[str, dict[str, list[list[HistoryPoint]]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.config and validated(result.config):
            curves[result.run.arm.dataset][result.run.arm.name].append(result.config.history)
    if not (shown := list(curves.items())[:MAX_PANELS]):
        return None
    columns, rows = min(2, len(shown)), -(-len(shown) // 2)
    figure = Figure((5.5 * columns + 1, 3.8 * rows), layout="constrained")
    figure.suptitle(label(title, 60 * columns))
    for number, (dataset, arms) in enumerate(shown, 1):
        panel = figure.add_subplot(rows, columns, number)
        for name, histories in list(arms.items())[:MAX_CURVES]:
            by_step = zip(*histories, strict=True)
            means = [100 * fmean(point.validation_accuracy or 0 for point in points) for points in by_step]
            panel.plot([point.step for point in histories[0]], means, label=" " + label(name, 40))
        panel.set(title=label(Path(dataset).name, 50), xlabel="step", ylabel="validation accuracy, %")
        panel.legend(fontsize=8, frameon=False)
    return figure
