"""A generated set of geometric shapes, after Bengio et al. 2009, so that training runs with no download."""

import math
import random
from collections.abc import Iterator, Sequence

from PIL import Image, ImageDraw

from robustbench_clo.data.image_set import ImageSet, choose_split

CLASSES = ("ellipse", "rectangle", "triangle")
SIZES = {"train": 10_000, "test": 2000}
SIDE, FINE = 32, 128
"""Shapes are drawn large and then shrunk, which smooths their edges."""


def open_shapes(split: str | None) -> ImageSet:
    chosen = choose_split(list(SIZES), split, "shapes")

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        return ((str(row), _draw(CLASSES[row % 3], random.Random(f"{chosen} {row}"))) for row in rows)

    return ImageSet("shapes", SIZES[chosen], lambda row: row % 3, read, CLASSES)


def _draw(shape: str, draws: random.Random) -> Image.Image:
    """Of random size, proportions, angle, place and colours."""

    def color() -> tuple[int, ...]:
        return tuple(int(256 * draws.random()) for _ in range(3))

    ground, figure = color(), color()
    while abs(0.3 * (ground[0] - figure[0]) + 0.59 * (ground[1] - figure[1]) + 0.11 * (ground[2] - figure[2])) < 40:
        figure = color()
    if shape == "triangle":
        angles = [(corner + draws.uniform(-0.15, 0.15)) / 3 for corner in range(3)]
    else:
        angles = [corner / 48 for corner in range(48)] if shape == "ellipse" else [1 / 8, 3 / 8, 5 / 8, 7 / 8]
    radius, squash, turn = FINE * draws.uniform(0.25, 0.45), draws.uniform(0.55, 1), draws.uniform(0, math.tau)
    centre = complex(*(draws.uniform(radius, FINE - radius) for _ in range(2)))
    outline = (complex(math.cos(math.tau * angle), squash * math.sin(math.tau * angle)) for angle in angles)
    points = [centre + radius * point * complex(math.cos(turn), math.sin(turn)) for point in outline]
    picture = Image.new("RGB", (FINE, FINE), ground)
    ImageDraw.Draw(picture).polygon([(point.real, point.imag) for point in points], figure)
    return picture.reduce(FINE // SIDE)
