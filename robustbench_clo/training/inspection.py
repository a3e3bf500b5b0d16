"""`inspect` shows how a measure is distributed over a data set and its classes."""

import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from robustbench_clo import measures
from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.outputs import OutputFolder
from robustbench_clo.core.types import Progress, no_progress
from robustbench_clo.curricula.specs import CurriculumSpec, Ordering, Pacing
from robustbench_clo.data.catalog import open_for_training, open_image_set, refuse_inside
from robustbench_clo.data.framing import plain_framing
from robustbench_clo.data.selection import select
from robustbench_clo.hardness.images import image_hardness
from robustbench_clo.measures.images import BY_NAME
from robustbench_clo.measures.names import MEASURES
from robustbench_clo.plotting.plots import distribution_figure, sheet_figure
from robustbench_clo.training.data import read

SHOWN = 16


@dataclass(frozen=True)
class Spread:
    """The statistics of a measure over one class, or over all images."""

    name: str | None
    """The class, or None for all images."""
    n: int
    mean: float
    std: float
    quantiles: tuple[float, ...]
    """The minimum, the three quartiles and the maximum."""


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`."""

    dataset: str
    measure: str
    spreads: list[Spread]
    """The statistics over all images, followed by those of each class."""
    rows: list[int]
    values: NDArray[np.float64]
    """The measure's value for each of the data set's `rows`."""


def inspect(
    dataset: Any,
    measure: str = "entropy",
    *,
    out: str | os.PathLike[str] | None = None,
    split: str | None = None,
    limit: int | None = None,
    size: int | None = None,
    device: str | None = None,
    progress: Progress = no_progress,
) -> Inspection:
    """Compute an image or hardness measure for each image of a data set, and summarise it by class.

    Args:
        dataset: A data set, in any form that `evaluate` takes.
        measure: The measure's name, with the option `bins` or `features` if need be, as in "mi:bins=16".
        out: A folder for two figures: the distribution, and the easiest and hardest images. None draws nothing.
        split: The split to measure. The default is the training split.
        limit: Measure only this many images.
        size: The side in pixels to which photos are cropped. The default is 224, and small images keep their size.
        device: "cpu", "cuda" or "cuda:N". The default is CUDA if it is present.
        progress: A function that is called with the current step and the share of it that is done.

    Returns:
        Each image's value, and the statistics over all images and by class.

    Example:
        >>> inspection = inspect("shapes", "entropy", limit=100)
        >>> inspection.values.shape
        (100,)
    """
    spec = CurriculumSpec.parse(measure)
    if spec.name not in MEASURES:
        raise CloBenchError(f"{spec.name} measures nothing. See `clo-bench list measures`.")
    if set(re.findall(r"(\w+)\s*=", measure)) - {"bins", "features"}:
        raise CloBenchError("`inspect` takes only the options bins and features. The others are for training.")
    folder = None if out is None else OutputFolder(out)
    figures = f"{spec.name}-distribution.png", f"{spec.name}-sheet.png"
    if folder:
        refuse_inside(folder.path, dataset)
        folder.require_free(figures)
    limit = whole_number("limit", limit, 1)
    image_set = open_image_set(dataset, split, limit) if split else open_for_training(dataset, limit)
    rows, framing = select(image_set, limit, 0), plain_framing(image_set, size)
    data = read(image_set, rows, framing, partial(progress, "Reading images"))
    if isinstance(spec.options, Pacing):
        report = partial(progress, "Measuring images")
        values = hardness = image_hardness(spec.name, data.images, data.labels, spec.options.features, device, report)
    else:
        assert isinstance(spec.options, Ordering)
        values = measures.measure(spec.name, data.images, bins=spec.options.bins)
        hardness = -values if BY_NAME[spec.name].high_is_similar else values

    def name_of(label: int) -> str:
        return image_set.class_names[label] if image_set.class_names else str(label)

    by_class = {name_of(label): values[data.labels == label].numpy() for label in data.labels.unique().tolist()}
    if folder:
        ranked = hardness.argsort(stable=True).tolist()

        def shown(at: int) -> tuple[Tensor, str]:
            return data.images[at], f"{name_of(int(data.labels[at]))[:18]}\n#{rows[at]}: {values[at]:.3g}"

        extremes = {"Easiest": ranked[:SHOWN], "Hardest": ranked[::-1][:SHOWN]}
        sheet = {f"{title} by {spec.name}": list(map(shown, places)) for title, places in extremes.items()}
        folder.write(figures[0], distribution_figure(spec.name, by_class))
        folder.write(figures[1], sheet_figure(sheet))
    spreads = [_spread(name, part) for name, part in [(None, values.numpy()), *by_class.items()]]
    return Inspection(image_set.name, spec.name, spreads, rows, values.numpy())


def _spread(name: str | None, values: NDArray[Any]) -> Spread:
    quantiles = tuple(np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist())
    return Spread(name, len(values), float(values.mean()), float(values.std()), quantiles)
