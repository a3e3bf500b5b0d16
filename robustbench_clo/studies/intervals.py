"""95% intervals for a weighted sum of arms, which allow for other training seeds and for other images."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import t

from robustbench_clo.core.intervals import wilson

type Values = NDArray[np.float64]


def t_radius(values: Sequence[float] | Values) -> float:
    """Half the width of Student's interval for the mean of two or more values."""
    return float(t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values)))


def image_radius(weights: Sequence[float], outcomes: Sequence[Values]) -> float:
    """Half the width of the interval over images, given each arm's outcomes [seeds, images] on the same images.

    Its second part is Wilson's bound on the share of images with an outcome that was never seen. It keeps the interval
    open when all images agree.
    """
    paired = sum(weight * each.mean(0) for weight, each in zip(weights, outcomes, strict=True))
    images = outcomes[0].shape[1]
    seen = t_radius(np.asarray(paired)) if images > 1 else 0.0
    return math.hypot(seen, reach(weights) * wilson(0, images)[1])


def reach(weights: Sequence[float]) -> float:
    """The largest size of this weighted sum of values from 0 to 1."""
    return max(sum(weight for weight in weights if weight > 0), -sum(weight for weight in weights if weight < 0))
