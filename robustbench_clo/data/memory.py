"""Reads the tensors and torch Datasets that are handed to the Python API."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data import columns
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.values import as_classes, as_index, is_name, reader

COMPARED = 32
EARLY_BYTES = 2**26
"""A Dataset makes an image with each label. So many bytes of them are kept for their first reading."""


@dataclass(frozen=True)
class Naming:
    """The names of a Dataset's classes."""

    names: list[str] | None = None
    numbered: bool = True
    renumber: Callable[[int, int], int] = lambda row, label: label
    """Turns a row's label into an index into `names`."""


def open_tensors(images: Any, labels: Any, earlier_rules: bool = False) -> ImageSet:
    """Open a sequence of images and a sequence of labels as an image set."""
    with explained("The pair (images, labels) needs two sequences"):
        equal = len(images) == len(labels)
    if not equal:
        raise CloBenchError(f"There are {len(images)} images but {len(labels)} labels.")
    titles = list(getattr(labels, "columns", ()))  # a DataFrame of one-hot labels
    if not earlier_rules:  # pandas would look rows up by its index, which keeps the order from before a shuffle
        images, labels = (each.to_numpy() if hasattr(each, "iloc") else each for each in (images, labels))
    with explained("The labels of the pair (images, labels) cannot be read by position"):
        listed = [labels[row] for row in range(len(labels))] if earlier_rules else labels
    names, indices = as_classes(listed)
    numbered = names is None
    if len(titles) > 1 and all(map(is_name, titles)):
        names = titles
    read = reader(images.__getitem__, len(indices))
    return ImageSet(
        "tensors", len(indices), indices.__getitem__, read, names, numbered, cropped=True, may_vary=True, held=indices
    )


def open_dataset(dataset: Any, earlier_rules: bool = False) -> ImageSet:
    """Open a map-style Dataset as an image set."""
    inner = unwrapped(dataset)
    naming = Naming() if earlier_rules and isinstance(inner, ConcatDataset) else naming_of(dataset)
    return open_items(type(inner).__name__, len(dataset), lambda row: parts_of(dataset[row]), naming)


def open_items(name: str, size: int, parts_at: Callable[[int], Sequence[Any]], naming: Naming) -> ImageSet:
    """Open rows of which `parts_at` gives the image, the label and anything that follows them."""

    def item(row: int) -> Sequence[Any]:
        with explained(f"Item {row} of the Dataset cannot be read as (image, label)"):
            image, label, *rest = parts_at(row)
        return image, label, *rest

    early, labels = dict[int, Tensor](), dict[int, int]()

    def label(row: int) -> int:
        if row not in labels:
            image, found, *_ = item(row)
            if isinstance(image, Tensor) and (len(early) + 1) * image.nbytes <= EARLY_BYTES:
                early[row] = image.detach().clone()  # the Dataset may write to it again
            labels[row] = as_index(found, row)
        return naming.renumber(row, labels[row])

    def image_at(row: int) -> Any:
        if row in early:
            return early.pop(row)
        image, found, *_ = item(row)
        if isinstance(found, int) and found >= 0:  # any other label is checked only if it is asked for
            labels.setdefault(row, int(found))
        return image

    read = reader(image_at, size)
    first = item(0) if size else (None, None)
    if len(first) > 2:
        _refuse_row_numbers({row: item(row) for row in (0, size // 2, size - 1)})
    if is_name(first[1]):
        names, indices = as_classes([item(row)[1] for row in range(size)])
        return ImageSet(name, size, indices.__getitem__, read, names, numbered=False, cropped=True, may_vary=True)
    return ImageSet(name, size, label, read, naming.names, naming.numbered, cropped=True, may_vary=True)


def parts_of(item: Any) -> Sequence[Any]:
    """Return an item or a batch as a sequence that starts with the image and the label."""
    if hasattr(item, "_asdict") and columns.label_column(item._fields, "An item") not in (None, 1):
        item = item._asdict()
    elif is_dataclass(item):
        item = vars(item)
    if not isinstance(item, Mapping):
        return tuple(item)
    keys = list(item)
    image = columns.find_column(keys, (*columns.PIXELS, *columns.PATHS), "An item")
    label = columns.label_column(keys, "An item")
    if image is None or label is None:
        raise CloBenchError(f"An item needs the keys image and label. It has: {', '.join(map(str, keys))}.")
    return item[keys[image]], item[keys[label]]


def _refuse_row_numbers(items: dict[int, Sequence[Any]]) -> None:
    """Refuse items of (image, index, label), whose indices would pass for labels."""

    def holds_rows(place: int) -> bool:
        return all(np.array_equal(parts[place], row) for row, parts in items.items())

    if len(items) > 2 and holds_rows(1) and not holds_rows(2) and not isinstance(items[0][2], str):
        raise CloBenchError("The second part of each item is its row number. Give (image, label), with the rest after.")


def unwrapped(dataset: Any) -> Any:
    """Return the Dataset of which this one is a Subset, or else itself."""
    return unwrapped(dataset.dataset) if isinstance(dataset, Subset) else dataset


def naming_of(dataset: Any) -> Naming:
    """Return the class names, which tell what a label means unless the user has already relabelled."""
    if isinstance(dataset, Subset):
        inner = naming_of(dataset.dataset)
        return Naming(inner.names, inner.numbered, lambda row, label: inner.renumber(int(dataset.indices[row]), label))
    if isinstance(dataset, ConcatDataset):
        return _joined([naming_of(part) for part in dataset.datasets], [0, *dataset.cumulative_sizes])
    classes = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    if classes is None and isinstance(getattr(dataset, "features", None), Mapping):
        classes = _feature_names(dataset)
    if classes is None or getattr(dataset, "target_transform", None):
        return Naming()
    return Naming(list(map(str, classes)))


def _feature_names(dataset: Any) -> Any:
    """Return the names of a Hugging Face data set's ClassLabel, unless its transform relabels."""
    keys = list(dataset.features)
    if (position := columns.label_column(keys, "The Dataset")) is None:
        return None
    names = getattr(dataset.features[keys[position]], "names", None)
    if names and getattr(dataset, "format", {}).get("type") == "custom":
        stored = dataset.with_format(None).select_columns(keys[position])
        if relabels(lambda row: stored[row][keys[position]], lambda row: parts_of(dataset[row])[1], len(dataset)):
            return None
    return names


def relabels(before: Callable[[int], Any], after: Callable[[int], Any], size: int) -> bool:
    """Tell from some rows whether the user's code changes the labels, so that the class names no longer apply."""
    with explained("The Dataset's labels cannot be read"):
        return any(
            as_index(before(row), row) != as_index(after(row), row) for row in range(0, size, size // COMPARED + 1)
        )


def _joined(parts: list[Naming], starts: list[int]) -> Naming:
    """Match the classes of joined Datasets by name, since a folder that lacks a class numbers the others anew."""
    lists = [part.names for part in parts if part.names]
    if not lists:
        return Naming()
    longest, every = max(lists, key=len), sorted({name for names in lists for name in names})
    alike = all(names == longest for names in lists)
    if not alike and len(lists) < len(parts):
        raise CloBenchError("Joined Datasets number their classes differently, and one has no `classes`. Give it them.")
    names = longest if set(longest) == set(every) else every
    index = {name: position for position, name in enumerate(names)}

    def renumber(row: int, label: int) -> int:
        at = bisect_right(starts, row) - 1
        label, own = parts[at].renumber(row - starts[at], label), parts[at].names
        if alike or not own:
            return label
        if label >= len(own):
            raise CloBenchError(f"Label {row} is {label}, but its Dataset has only {len(own)} classes.")
        return index[own[label]]

    orders = {tuple(each) for each in lists if len(each) == len(names)}
    return Naming(names, len(orders) == 1 and all(part.numbered for part in parts), renumber)
