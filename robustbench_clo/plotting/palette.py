"""The colours and markers of models, which figures and pages share. Each colour shows on white and on near black."""

from typing import Any

COLORS = (
    *("#2f86d0", "#ee7d12", "#2ca048", "#e0393e", "#9b6fd0", "#a8715a", "#e36fc0", "#8a8f96", "#aaab1c", "#17b0c2"),
    *("#5b68f0", "#c9a064", "#5fc190", "#c23a7a", "#c24fe0", "#6f8a3c", "#f08f85", "#4f8585", "#dcae00", "#7fb0e8"),
)
MARKERS = dict(zip("osD^vP*X<>", "●■◆▲▼✚★✖◀▶", strict=True))
"""matplotlib's name of each marker, and the character that looks like it."""


def color_of(number: int) -> str:
    return COLORS[number % len(COLORS)]


def style_of(number: int) -> dict[str, Any]:
    """Where the colours start again, the markers are shifted by one."""
    marker = list(MARKERS)[(number + number // len(COLORS)) % len(MARKERS)]
    return {"color": color_of(number), "marker": marker, "markersize": 4}


def character_of(number: int) -> str:
    return MARKERS[style_of(number)["marker"]]
