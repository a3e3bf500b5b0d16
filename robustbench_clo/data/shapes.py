"""A generated set of geometric shapes, after Bengio et al. 2009, so that training runs with no download."""

import math
import random
from collections.abc import Iterator, Sequence

from PIL import Image, ImageDraw

from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.splits import choose_split

CLASSES = ("ellipse", "rectangle", "triangle")
SIZES = {"train": 10_000, "test": 2000}
SIDE, DRAWN_SIDE = 32, 128
"""Shapes are drawn large and then shrunk, which smooths their edges."""


def open_shapes(split: str | None) -> ImageSet:
    """Open the `train` or `test` split. Each image is drawn when it is read, from a seed of its own."""
    chosen = choose_split(list(SIZES), split, "shapes")

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        return ((str(row), _draw(CLASSES[row % 3], random.Random(f"{chosen} {row}"))) for row in rows)

    return ImageSet("shapes", SIZES[chosen], lambda row: row % 3, read, CLASSES)


def _draw(shape: str, rng: random.Random) -> Image.Image:
    """Draw a shape of random size, proportions, angle, place and colours."""

    def color() -> tuple[int, ...]:
        return tuple(int(256 * rng.random()) for _ in range(3))

    back, fill = color(), color()
    # The shape must differ enough from the background in brightness.
    while abs(0.3 * (back[0] - fill[0]) + 0.59 * (back[1] - fill[1]) + 0.11 * (back[2] - fill[2])) < 40:
        fill = color()
    if shape == "triangle":
        angles = [(corner + rng.uniform(-0.15, 0.15)) / 3 for corner in range(3)]
    else:
        angles = [corner / 48 for corner in range(48)] if shape == "ellipse" else [1 / 8, 3 / 8, 5 / 8, 7 / 8]
    radius, squash, rotation = DRAWN_SIDE * rng.uniform(0.25, 0.45), rng.uniform(0.55, 1), rng.uniform(0, math.tau)
    centre = complex(*(rng.uniform(radius, DRAWN_SIDE - radius) for _ in range(2)))
    outline = (complex(math.cos(math.tau * angle), squash * math.sin(math.tau * angle)) for angle in angles)
    points = [centre + radius * point * complex(math.cos(rotation), math.sin(rotation)) for point in outline]
    picture = Image.new("RGB", (DRAWN_SIDE, DRAWN_SIDE), back)
    ImageDraw.Draw(picture).polygon([(point.real, point.imag) for point in points], fill)
    return picture.reduce(DRAWN_SIDE // SIDE)
