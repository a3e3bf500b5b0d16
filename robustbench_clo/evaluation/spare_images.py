"""Finds labelled images that a task does not score, on which its defense can be chosen."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError, errors_in
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.seen import fingerprint, unseen_rows
from robustbench_clo.evaluation.task import Task
from robustbench_clo.records.setup import Setup

FEWEST = 16
"""Fewer images than this cannot tell the candidates apart."""
FEWEST_WANTED, MOST_WANTED, WANTED_PIXELS = 64, 512, 2**19


@dataclass(frozen=True)
class SpareImages:
    name: str
    images: Tensor
    """As uint8 [n, 3, height, width], in random order."""
    labels: Tensor


def wanted_images(pixels: int) -> int:
    """How many images a choice is made on, for a network with inputs of this many pixels."""
    return min(MOST_WANTED, max(FEWEST_WANTED, WANTED_PIXELS // pixels))


def spare_images(task: Task, setup: Setup, dataset: Any, choose_on: Any = None) -> SpareImages | None:
    """Images of `choose_on`, or else of a validation or training split, or else those that --limit leaves out.

    Scored images are recognised by their pixels, so copies of them are left out too.
    """
    count = wanted_images(task.framing.network_pixels)
    scored = {fingerprint(picture) for _, picture in task.image_set.read(list(task.labels))}
    if choose_on is not None:
        with errors_in("--choose-on"):
            if not (found := _drawn(task, setup, open_image_set(choose_on), (), scored, count)):
                raise CloBenchError(f"It needs at least {FEWEST} images that are not scored. Name other images.")
        return found
    for image_set in _other_splits(setup.dataset or dataset, 2 * count):
        with suppress(CloBenchError):  # another split may have other classes or sizes
            if found := _drawn(task, setup, image_set, (), scored, count):
                return found
    return _drawn(task, setup, task.image_set, task.labels, scored, count)


def _other_splits(dataset: Any, needed: int) -> Iterator[ImageSet]:
    for split in ("validation", "train"):
        with suppress(CloBenchError):
            yield open_image_set(dataset, split, needed)


def _drawn(
    task: Task, setup: Setup, image_set: ImageSet, taken: Collection[int], scored: Collection[int], count: int
) -> SpareImages | None:
    shuffled = torch.randperm(image_set.size, generator=torch.Generator().manual_seed(setup.seed)).tolist()
    drawn = [row for row in shuffled if row not in taken][: 2 * count]
    unseen = set(unseen_rows(image_set, sorted(drawn), scored)) if drawn else set()
    if len(rows := [row for row in drawn if row in unseen][:count]) < FEWEST:
        return None
    vocabulary = Vocabulary.of(task.network, task.vocabulary.outputs)
    mapping = map_labels(image_set, set(map(image_set.label, rows)), vocabulary, setup.label_map)
    images = dict(zip(sorted(rows), task.framing.read(image_set, sorted(rows)), strict=True))
    labels = torch.tensor([mapping[image_set.label(row)] for row in rows])
    return SpareImages(image_set.name, torch.stack([images[row][1] for row in rows]), labels)
