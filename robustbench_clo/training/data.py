"""Reads a data set into memory as training, validation and test images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.core.classes import interleave
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import digest_of
from robustbench_clo.data.catalog import catalog_name, open_image_set, open_split
from robustbench_clo.data.framing import Framing
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.seen import unseen_rows, with_fingerprints
from robustbench_clo.data.selection import select
from robustbench_clo.data.splits import HELD_OUT_SPLITS
from robustbench_clo.models.folder import ImageCounts

MAX_BYTES = 8 * 2**30
MAX_CLASSES = 100_000
MAX_VALIDATION = 1000
IMAGES_READ_TWICE = 256


@dataclass(frozen=True)
class Labelled:
    """Images [n, 3, height, width] as uint8, with their labels."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Labelled:
        return Labelled(self.images[rows], self.labels[rows])

    @property
    def digests(self) -> tuple[str, str]:
        # The images usually lie in memory with channels last, so this order needs no copy.
        return digest_of(self.images.permute(0, 2, 3, 1)), digest_of(self.labels)


@dataclass(frozen=True)
class Splits:
    training: Labelled
    validation: Labelled
    test: Labelled | None
    fingerprints: frozenset[int]
    """A hash of each training image, by which `evaluate` recognises it."""

    @property
    def majority(self) -> float:
        """The largest class's share of the training images."""
        return int(self.training.labels.bincount().max()) / len(self.training)

    @property
    def counts(self) -> ImageCounts:
        return {"training": len(self.training), "validation": len(self.validation), "test": len(self.test or ())}


Indices = Callable[[ImageSet, set[int]], dict[int, int]]
"""A function that maps these labels of an image set to the network's class indices."""


@dataclass(frozen=True)
class Classes:
    """The names of a network's classes, and how the labels of each split map to them."""

    names: list[str]
    in_training: Indices
    in_test: Indices


_last: ContextVar[dict[str, Splits] | None] = ContextVar("last splits", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Keep the last run's images in memory, so that the next run need not read the same ones again."""
    token = _last.set({})
    try:
        yield
    finally:
        _last.reset(token)


def remembered(key: str, read: Callable[[], Splits]) -> Splits:
    """Call `read`, unless `remembering` has kept the splits with this key."""
    if (last := _last.get()) is None:
        return read()
    if key not in last:
        last.clear()
        last[key] = read()
    return last[key]


def open_splits(dataset: Any, limit: int | None) -> tuple[ImageSet, str | None, ImageSet | None]:
    """Return the training images, the name of the split that `evaluate` should open, and any labelled test images."""
    if (training := open_split(dataset, "train", limit)) is None:
        whole = open_image_set(dataset)
        if named := next(filter(None, (open_split(dataset, name) for name in HELD_OUT_SPLITS)), None):
            raise CloBenchError(f"The data set has {named.name} but no train split. Test images are not trained on.")
        return whole, None, None
    for name in (None,) if catalog_name(dataset) else HELD_OUT_SPLITS:
        held_out = open_split(dataset, name)
        if held_out and training.from_folders and _is_listed_by_number(held_out, training):
            continue
        if held_out and (name or held_out.size != training.size):  # the default split may be the training split
            return training, name, held_out
    return training, "train", None


def _is_listed_by_number(held_out: ImageSet, training: ImageSet) -> bool:
    """Tell whether a list numbers classes that the training folders name, as Caffe's does. None can be matched."""
    names = held_out.class_names or ()
    return (
        not held_out.from_folders and all(map(str.isdecimal, names)) and not {*names} & {*(training.class_names or ())}
    )


def classes_of(image_set: ImageSet) -> Classes:
    """Return the classes of a new network for these images.

    Test labels are matched by name, since a test split that lacks a class's folder numbers its classes differently.
    """
    labels = {image_set.label(row) for row in range(image_set.size)}
    if len(labels) < 2 or max(labels) >= MAX_CLASSES:
        raise CloBenchError(
            f"Training needs 2 to {MAX_CLASSES:,} classes, numbered from 0. Check the labels of {image_set.name}."
        )
    names = list(image_set.class_names or map(str, range(max(labels) + 1)))

    def in_test(test: ImageSet, labels: set[int]) -> dict[int, int]:
        if test.class_names and not test.numbered and (new := set(test.class_names) - set(names)):
            raise CloBenchError(f"{test.name} has the class {min(new)!r}, and the training split does not.")
        return map_labels(test, labels, Vocabulary(names, len(names)), None)

    return Classes(names, lambda image_set, labels: {label: label for label in labels}, in_test)


def set_apart(image_set: ImageSet, rows: Sequence[int], share: float, most: int) -> tuple[list[int], list[int]]:
    """Split the rows into training and validation rows, alike for all seeds. Each class keeps a training image."""
    labels = torch.tensor([image_set.label(row) for row in rows])
    order = interleave(torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)), labels)
    count = min(most, round(share * len(rows)), len(rows) - len(labels.unique()))
    apart = set(order[len(rows) - count :].tolist())
    return [row for at, row in enumerate(rows) if at not in apart], [rows[at] for at in sorted(apart)]


def read(image_set: ImageSet, rows: Sequence[int], framing: Framing, report: Callable[[float], None]) -> Labelled:
    """Read these rows into memory, framed for the network."""
    if 3 * framing.pixels * len(rows) > MAX_BYTES:
        raise CloBenchError(
            f"{len(rows):,} images of {framing.size[0]}×{framing.size[1]} are held in memory, and the limit is "
            f"{MAX_BYTES // 2**30} GB. Lower --size or --limit."
        )
    images = torch.empty(len(rows), *framing.size, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    for at, (_, image) in enumerate(framing.read(image_set, rows) if rows else ()):
        images[at] = image
        if at % 256 == 0:
            report(at / len(rows))
    if rows:
        framing.require_repeatable(image_set, rows[:IMAGES_READ_TWICE], images)
    return Labelled(images, torch.tensor([image_set.label(row) for row in rows], dtype=torch.long))


def read_splits(
    image_set: ImageSet,
    test_set: ImageSet | None,
    limit: int | None,
    validation: float | None,
    framing: Framing,
    classes: Classes,
    trained_on: frozenset[int],
    channels_last: bool,
    report: Callable[[float], None],
) -> Splits:
    """Read all three splits. Images that the model was `trained_on` before are left out of validation and test."""

    def unseen(image_set: ImageSet, rows: Sequence[int]) -> Sequence[int]:
        return unseen_rows(image_set, rows, trained_on) if trained_on and rows else rows

    def labelled(image_set: ImageSet, rows: Sequence[int], indices: Indices) -> Labelled:
        mapping = indices(image_set, set(map(image_set.label, rows)))
        found = read(image_set, rows, framing, report)
        images = found.images if channels_last else found.images.contiguous()
        return Labelled(images, torch.tensor([mapping[label] for label in found.labels.tolist()]).long())

    rows, seen = select(image_set, limit, 0), dict[int, int]()
    # Without a test split, the validation images are also the ones that `evaluate` scores.
    most = MAX_VALIDATION if validation is None and test_set else len(rows)
    kept, apart = set_apart(image_set, rows, 0.1 if validation is None else validation, most)
    return Splits(
        labelled(with_fingerprints(image_set, seen), kept, classes.in_training),
        labelled(image_set, unseen(image_set, apart), classes.in_training),
        labelled(test_set, unseen(test_set, select(test_set, limit, 0)), classes.in_test) if test_set else None,
        frozenset(seen.values()),
    )
