"""Confidence intervals for proportions, such as accuracies."""

import math
from statistics import NormalDist

Interval = tuple[float, float]

Z_95 = NormalDist().inv_cdf(0.975)


def wilson(successes: int, n: int) -> Interval:
    """Return the 95% Wilson score interval for `successes` out of `n` trials."""
    centre = (successes + Z_95**2 / 2) / (n + Z_95**2)
    radius = Z_95 * math.sqrt(successes * (n - successes) / n + Z_95**2 / 4) / (n + Z_95**2)
    return (centre - radius if successes else 0.0, centre + radius if successes < n else 1.0)


def percent(share: float, interval: Interval) -> tuple[str, str]:
    """Format a proportion and its interval as percentages, such as `50.0` and `(23.7–76.3)`."""
    return f"{100 * share:.1f}", f"({100 * interval[0]:.1f}–{100 * interval[1]:.1f})".replace("100.0", "100")
