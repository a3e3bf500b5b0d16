"""Plots of an attack's results: accuracy against the budget, success against passes, and where edits land."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter
from numpy.typing import NDArray

from robustbench_clo.core.regions import Region
from robustbench_clo.plotting.plots import label, styled
from robustbench_clo.records.scores import Row
from robustbench_clo.records.success import SuccessCurve
from robustbench_clo.records.wording import share

UNCONVERGED = "≤ and ≥ mark a search that had not converged"
ATTACKED, PROVEN, UNKNOWN = "#b3261e", "#1a6b3c", "#e3e8ef"
MAP_CELLS = 32
"""A larger image is mapped in cells of several pixels, since single ones would be too faint to see."""


def mark_unconverged(panel: Any, x: Any, y: Any, rows: Sequence[Row], sign: str, color: str) -> None:
    """Write ≤ or ≥ before each point whose row has not converged, as the tables do."""
    for *point, row in zip(x, y, rows, strict=True):
        if not row.converged:
            style = {"ha": "right", "va": "center", "color": color, "weight": "bold", "size": 11, "zorder": 5}
            panel.annotate(sign, point, (-3, 0), textcoords="offset points", **style)


def plot_success(panel: Any, curve: SuccessCurve, row: Row, **style: Any) -> None:
    """Add one curve of the success rate against passes to a panel."""
    [line] = panel.step(*curve, where="post", **style)
    panel.update_datalim([(curve.queries[-1], 0)])  # without a correct image, the curve has no point
    if not row.converged:
        end = curve.queries[-1], curve.success_rate[-1]
        panel.annotate("≥", end, (3, 0), textcoords="offset points", va="center", color=line.get_color())
    panel.set_xscale("symlog", linthresh=1, linscale=0.3)
    panel.set(xlim=(0, 1.4 * panel.dataLim.xmax), ylim=(-0.02, 1.02), ylabel="attack success rate")
    panel.set_xlabel("passes per image; at 0, what smaller budgets broke")
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


@styled
def success_figure(curves: Sequence[tuple[Row, SuccessCurve]]) -> Figure:
    """Plot the success rate against passes, with a curve for each row."""
    figure = Figure((9, 4 + 0.2 * -(-len(curves) // 2)), layout="constrained")
    panel = figure.subplots()
    for number, (row, curve) in enumerate(curves):
        name = f" {label(row.model, 32)}, {label(row.attack, 24)}, budget {row.budget}"  # a leading _ would hide it
        plot_success(panel, curve, row, label=name, linestyle=("-", "--", ":", "-.")[number // 10 % 4])
    remark = None if all(row.converged for row, _ in curves) else UNCONVERGED
    figure.legend(loc="outside lower center", ncols=2, fontsize=8, frameon=False, title=remark, title_fontsize=8)
    return figure


@styled
def bounds_figure(rows: Sequence[Row]) -> Figure:
    """Plot one model's accuracy at each budget, from above by the attack and from below by any certificate."""
    figure = Figure((8.5, 4), layout="constrained")
    panel, steps = figure.subplots(), np.arange(len(rows) + 1)
    clean, has_proof = rows[0].clean_acc, rows[0].certified_acc is not None
    upper = np.array([clean, *(row.attack_acc for row in rows)])
    lower = np.array([clean, *(row.certified_acc or 0 for row in rows)])
    ends = np.array([rows[0].clean_acc_ci, *(row.attack_acc_ci for row in rows)]).T
    found = "Upper bound: what the attack left, with its margin of error"
    attacked = panel.errorbar(steps, upper, abs(ends - upper), marker="o", color=ATTACKED, elinewidth=0.7, label=found)
    proof = "Lower bound: proven against any attack" if has_proof else "Lower bound: zero, since nothing is proven"
    [proven] = panel.plot(steps[1:], lower[1:], "s--", color=PROVEN, markersize=4, label=proof)
    # Bars, since the bounds hold at the budgets that were tried, and not between them.
    between = "The accuracy under the best possible attack lies in here"
    gap = panel.bar(steps[1:], (upper - lower)[1:], 0.5, lower[1:], color=UNKNOWN, label=between)
    for step, value, converged in zip(steps, upper, [True, *(row.converged for row in rows)], strict=True):
        text = f"{'' if converged else '≤'}{share(value)}" if len(rows) <= 16 else "" if converged else "≤"
        panel.annotate(text, (step, value), (4, 5), textcoords="offset points", color=ATTACKED, weight="bold", size=9)
    is_patch = rows[0].threat == "patch"
    names = [f"{row.side}×{row.side}" if is_patch else str(row.budget) for row in rows]
    panel.set_xticks(steps, ["none", *names], rotation=90 * ((len(rows) > 12 and is_patch) or len(rows) > 20))
    panel.set(ylim=(-0.03, 1.08), xlim=(-0.4, len(rows) + 0.6), ylabel="images classified correctly")
    panel.set_xlabel("size of the attacker's patch, in pixels" if is_patch else "pixels that the attacker may change")
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(handles=[attacked, gap, proven], loc="outside lower left", frameon=False, fontsize=9)
    return figure


@styled
def map_figure(counts: NDArray[np.int64], region: Region | None) -> Figure:
    """Draw how often the edits changed each part of the image. `counts` is [height, width]."""
    (height, width), cell = counts.shape, -(-max(counts.shape) // MAP_CELLS)
    sums = np.add.reduceat(np.add.reduceat(counts, range(0, height, cell)), range(0, width, cell), 1)
    figure = Figure((4.8, 3.8), layout="constrained")
    panel, extent = figure.subplots(), (0, sums.shape[1] * cell, sums.shape[0] * cell, 0)
    shown = panel.imshow(sums, "Reds", vmin=0, extent=extent, interpolation="nearest")
    if region:
        centres = np.arange(width + 2) - 0.5, np.arange(height + 2) - 0.5
        panel.contour(*centres, np.pad(region.mask.numpy(), 1), [0.5], colors="black", linewidths=1.2)
    panel.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0))
    panel.spines[:].set(visible=True, color="grey")
    scale = figure.colorbar(shown, label="times changed" if cell == 1 else f"changes per {cell}×{cell} pixels")
    scale.ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return figure
