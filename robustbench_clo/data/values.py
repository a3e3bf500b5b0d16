"""Converts the images and labels that are held in memory, in whatever layout they have."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.image_set import from_names
from robustbench_clo.data.images import checked_bytes, decode, picture_of, to_rgb

SAMPLED = 8


def reader(image_at: Callable[[int], Any], size: int) -> Callable[[Sequence[int]], Iterator[tuple[str, Image.Image]]]:
    """Make an image set's `read` from a function that gives a row's image."""

    @cache
    def holds_bytes() -> bool:
        return any(_tensor(image_at(row), row).max() > 1 for row in range(min(SAMPLED, size)))

    return lambda rows: ((str(row), as_picture(image_at(row), row, holds_bytes)) for row in rows)


def as_picture(image: Any, row: int, holds_bytes: Callable[[], bool] = bool) -> Image.Image:
    """Convert a Pillow image, an array, an encoded file or a path to an RGB image.

    `holds_bytes` tells whether wide integers that are all 0 or 1 are a nearly black image, and not black and white.
    """
    if isinstance(image, Mapping) and "bytes" in image:  # as Hugging Face stores images
        image = image["bytes"] or image.get("path")
    if isinstance(image, bytes):
        return decode(BytesIO(image), str(row))
    if isinstance(image, str | os.PathLike):
        return decode(Path(image), str(image))
    if isinstance(image, Image.Image):
        return to_rgb(image, str(row))
    values = _channels_first(_tensor(image, row), row)
    if values.dtype in (torch.int16, torch.int32, torch.int64):
        low, high = map(int, values.aminmax())
        if low >= 0 and high <= 255 and (high > 1 or holds_bytes()):
            values = values.byte()
    with explained(f"Image {row} has the type {values.dtype}", "Give floats in [0, 1] or uint8."):
        return picture_of(checked_bytes(values, f"Image {row}").expand(3, -1, -1))


def _tensor(image: Any, row: int) -> Tensor:
    if isinstance(image, Tensor):
        return image.detach().cpu()
    with explained(f"Image {row} is neither a tensor nor a PIL image"):
        values = np.asarray(image)
        # The copy is writable and has the strides and byte order that torch needs.
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))


def _channels_first(values: Tensor, row: int) -> Tensor:
    if values.ndim == 2:
        return values[None]
    if values.ndim == 3 and len(values) in (1, 3):
        return values
    if values.ndim == 3 and values.shape[2] in (1, 3):
        return values.permute(2, 0, 1)
    raise CloBenchError(
        f"Image {row} has shape {tuple(values.shape)}. Give [3, height, width], [height, width, 3], "
        "or one channel for grey."
    )


def as_index(label: Any, row: int) -> int:
    """Convert a number or a one-hot vector to a class index."""
    with explained(f"Label {row} is not one class index"):
        values = np.asarray(label.tolist() if isinstance(label, Tensor) else label, float).squeeze()
    if values.ndim == 1 and np.count_nonzero(values) == 1 == values.sum():
        return int(values.argmax())
    if values.ndim:
        raise CloBenchError(f"Label {row} is not one class index, nor one-hot. Give each image exactly one class.")
    if not (number := float(values)).is_integer() or number < 0:
        raise CloBenchError(f"Label {row} is {number:g}, which is no class index.")
    return int(number)


def is_name(label: Any) -> bool:
    """Tell whether a label is the name of a class, and not its number."""
    return isinstance(label, str | bytes) and not label.strip().isdigit()


def as_classes(labels: Sequence[Any]) -> tuple[list[str] | None, list[int]]:
    """Return the sorted names of the classes, or None if the labels are numbers, and each row's index."""
    if not any(map(is_name, labels)):
        return None, [as_index(label, row) for row, label in enumerate(labels)]
    for row, label in enumerate(labels):
        if not isinstance(label, str | bytes):
            raise CloBenchError(f"Label {row} is {label!r}, and others are names. Name its class or remove the row.")
    return from_names([label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in labels])
