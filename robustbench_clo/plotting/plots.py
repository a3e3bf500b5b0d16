"""Renders figures to bytes. Names that users chose are drawn as plain text, never parsed as mathematics."""

import io
import warnings
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from robustbench_clo.core.outputs import OutputFolder
from robustbench_clo.core.text import printable
from robustbench_clo.models.folder import FitnessCheck, HistoryPoint

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
styled = rc_context(STYLE)
METADATA: Any = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {"Software": "clo-bench"}}
CLASSES_SHOWN = 40
SHEET_COLUMNS = 8


@styled
def history_figure(history: Sequence[HistoryPoint], checks: Sequence[FitnessCheck]) -> bytes:
    """Plot a training run's loss, accuracy, regularisation loss and sparsity, with the fitness tests' verdicts."""
    figure = Figure((10, 7))
    figure.subplots_adjust(0.07, 0.07, 0.98, 0.95, hspace=0.3)  # a layout engine would draw it twice
    loss, accuracy, regularization, sparsity = panels = figure.subplots(2, 2).flatten()
    steps = [point.step for point in history]
    for panel, name in ((loss, "loss"), (accuracy, "accuracy")):
        panel.plot(steps, [getattr(point, name) for point in history], ".-", label="training")
        if history[0].validation_loss is not None:
            panel.plot(steps, [getattr(point, f"validation_{name}") for point in history], ".-", label="validation")
    for verdict, style in (("rerun", ":"), ("terminate", "--")):
        if at := sorted({check.step for check in checks if check.verdict == verdict}):
            loss.vlines(at, 0, 1, "grey", style, f"controller: {verdict}", transform=loss.get_xaxis_transform())
    regularization.plot(steps, [point.regularization_loss for point in history], ".-")
    layers = list(history[0].sparsity)
    for depth, layer in enumerate(layers):
        color = colormaps["viridis"](depth / max(1, len(layers) - 1))
        end = {0: "first layer", len(layers) - 1: "last layer"}.get(depth)
        sparsity.plot(steps, [point.sparsity[layer] for point in history], color=color, linewidth=0.8, label=end)
    if layers:
        sparsity.plot(steps, [fmean(point.sparsity.values()) for point in history], "k.-", label="mean")
        sparsity.legend()
    titles = "Cross-entropy", "Accuracy", "Regularisation loss", "Activation sparsity"
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel="step")
    loss.legend()
    accuracy.legend()
    return rendered(figure)


@styled
def distribution_figure(measure: str, by_class: Mapping[str, NDArray[Any]]) -> bytes:
    """Plot a measure over all images and by class. Of many classes, only those with extreme medians are shown."""
    names = sorted(by_class, key=lambda name: float(np.median(by_class[name])))
    if len(names) > CLASSES_SHOWN:
        names = names[: CLASSES_SHOWN // 2] + names[-CLASSES_SHOWN // 2 :]
    figure = Figure((11, max(4, 1 + len(names) / 4)), layout="constrained")
    whole, classes = figure.subplots(1, 2)
    whole.hist(np.concatenate(list(by_class.values())), bins=50)
    whole.set(title="All images", xlabel=measure, ylabel="images")
    ticks = [label(name, 30) for name in names]
    classes.boxplot([by_class[name] for name in names], orientation="horizontal", tick_labels=ticks, sym="")
    classes.set(title="By class" if len(names) == len(by_class) else "The lowest and highest classes", xlabel=measure)
    return rendered(figure)


@styled
def sheet_figure(groups: Mapping[str, Sequence[tuple[Tensor, str]]]) -> bytes:
    """Draw groups of uint8 images, with a title for each group and a caption for each image."""
    rows = -(-max(map(len, groups.values())) // SHEET_COLUMNS)
    figure = Figure((12, len(groups) * (1.9 * rows + 0.4)))
    figure.subplots_adjust(0.01, 0.01, 0.99, 0.96, hspace=0.1)
    # A group shares one panel, since laying out a panel takes longer than drawing all of the group's images.
    for panel, (title, items) in zip(figure.subplots(len(groups), squeeze=False).flat, groups.items(), strict=True):
        for place, (image, caption) in enumerate(items):
            row, left = divmod(place, SHEET_COLUMNS)
            top, (down, across) = 1.25 * row + 0.3, 0.92 * np.array(image.shape[1:]) / max(image.shape[1:])
            extent = left + (1 - across) / 2, left + (1 + across) / 2, top + down, top
            panel.imshow(image.permute(1, 2, 0).numpy(), interpolation="nearest", extent=extent)
            panel.text(left + 0.5, top - 0.02, caption, ha="center", va="bottom", size=8)
        panel.set(title=title, xlim=(0, SHEET_COLUMNS), ylim=(1.25 * rows, 0))
        panel.set_axis_off()
    return rendered(figure)


def label(text: str, most: int) -> str:
    """Make a name printable, and shorten it in the middle to at most `most` characters."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most - 9]}…{text[-8:]}"


@rc_context({**STYLE, "svg.hashsalt": "", "pdf.fonttype": 42})
def rendered(figure: Figure, form: str = "png") -> bytes:
    """Return the figure as a PNG, PDF or SVG file. It has no date, so that equal figures give equal files."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(buffer, format=form, dpi=100, metadata=METADATA[form])
    return buffer.getvalue()


def export(figure: Figure, folder: OutputFolder, name: str) -> None:
    """Write the figure into the folder, as both PNG and PDF."""
    for form in ("png", "pdf"):
        folder.write(f"{name}.{form}", rendered(figure, form))
