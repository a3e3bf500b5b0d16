"""Reads the tensors and torch Datasets that are handed to the Python API."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from PIL import Image

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.images import checked_bytes, picture_of, to_rgb


def open_tensors(images: Any, labels: Any) -> ImageSet:
    """Open a sequence of images and a sequence of labels as an image set."""
    with explained("The pair (images, labels) needs two sequences"):
        equal = len(images) == len(labels)
    if not equal:
        raise CloBenchError(f"There are {len(images)} images but {len(labels)} labels.")
    read = partial(_read, lambda row: images[row])
    return ImageSet("tensors", len(labels), lambda row: _label(labels[row], row), read, cropped=True, may_vary=True)


def open_dataset(dataset: Any) -> ImageSet:
    """Open a torch Dataset whose items are (image, label) as an image set."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise CloBenchError(
            f"A {type(dataset).__name__} is not a data set. Give a name, a path, a pair (images, labels), "
            "or a Dataset with a length whose items are (image, label)."
        )

    def item(row: int) -> tuple[Any, Any]:
        with explained(f"Item {row} of the Dataset cannot be read as (image, label)"):
            image, label = dataset[row]
        return image, label

    # Class names tell which of the model's classes a label means, unless the user has already relabelled.
    inner = dataset
    while isinstance(inner, torch.utils.data.Subset):
        inner = inner.dataset
    classes = getattr(inner, "wnids", getattr(inner, "classes", None))
    names = list(map(str, classes)) if classes is not None and not getattr(inner, "target_transform", None) else None
    label, read = cache(lambda row: _label(item(row)[1], row)), partial(_read, lambda row: item(row)[0])
    return ImageSet(type(inner).__name__, len(dataset), label, read, names, cropped=True, may_vary=True)


def _read(image_at: Callable[[int], Any], rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
    return ((str(row), _picture(image_at(row), row)) for row in rows)


def _label(value: Any, row: int) -> int:
    with explained(f"Label {row} is not one class index"):
        number = float(value)
    if not number.is_integer() or number < 0:
        raise CloBenchError(f"Label {row} is {number:g}, which is no class index.")
    return int(number)


def _picture(image: Any, row: int) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(image, str(row))
    with explained(f"Image {row} is neither a tensor nor a PIL image"):
        values = torch.as_tensor(image).cpu()
    if values.ndim != 3 or len(values) != 3:
        raise CloBenchError(f"Image {row} has shape {tuple(values.shape)}. Images are RGB, [3, height, width].")
    return picture_of(checked_bytes(values, f"Image {row}"))
