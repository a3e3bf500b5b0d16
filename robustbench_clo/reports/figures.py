"""Lays out the leaderboard's plots: side by side with a legend for files, and one at a time for the page."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from robustbench_clo.plotting.curves import UNCONVERGED
from robustbench_clo.plotting.palette import style_of
from robustbench_clo.plotting.plots import label, rendered, styled
from robustbench_clo.reports.figure_sets import FigureSet
from robustbench_clo.reports.panels import Panel, panels_of
from robustbench_clo.reports.ranking import grouped

DARK_MODE = b"""<style>@media (prefers-color-scheme: dark) {
svg { fill: #dfe3e8 }
[style*="stroke: #000000"] { stroke: #dfe3e8 !important }
[style*="fill: #ffffff"] { fill: #14171c !important }
}</style></svg>"""
"""Swaps black and white in matplotlib's SVG, and leaves the models' colours alone."""


def figures(figure_set: FigureSet) -> Iterator[tuple[str, Figure]]:
    """Draw the figures of a set, each with its name."""
    for panels in grouped(panels_of(figure_set.curves), lambda panel: panel.figure):
        yield panels[0].figure, _with_legend(figure_set, panels)


@styled
def _with_legend(figure_set: FigureSet, panels: Sequence[Panel]) -> Figure:
    curves = figure_set.curves
    figure = Figure((11, panels[0].height + 0.2 + 0.2 * -(-len(curves) // 2)), layout="constrained")
    figure.suptitle(label(figure_set.title, 130))
    _draw(figure, panels)
    handles = [Line2D([], [], **style_of(curve.style)) for curve in curves]
    names = [" " + label(curve.name, 80) for curve in curves]  # a leading underscore would hide it
    legend = figure.legend(handles, names, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    if panels[0].figure != "training" and not all(row.converged for curve in curves for row in curve.rows):
        legend.set_title(UNCONVERGED, FontProperties(size=8))
    return figure


@styled
def as_svg(panel: Panel) -> bytes:
    """One plot, narrow enough for a phone."""
    figure = Figure((5, panel.height), layout="constrained")
    _draw(figure, [panel])
    return rendered(figure, "svg").replace(b"</svg>", DARK_MODE)


def _draw(figure: Figure, panels: Sequence[Panel]) -> None:
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.set_title(panel.title, fontsize=10)
        panel.draw(axes)
