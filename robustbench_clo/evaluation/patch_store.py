"""Trains universal patches on images that are never scored, and stores them."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import digest_of, seed_of
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.threats import Patch
from robustbench_clo.data.catalog import open_for_training
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.evaluation.task import Task
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.runtime.engine import Engine, within_memory
from robustbench_clo.search.protocols import PatchTraining, Trainable

MAX_IMAGES, MAX_PIXELS = 5000, 2**25
"""The limits on the training images, which are held in memory. That many pixels take 100 MB."""


class PatchStore:
    """Holds a task's training images, and trains each patch once."""

    def __init__(self, task: Task, dataset: Any, seed: int, store: Store) -> None:
        """Read the data set's training split, or all of it if it has none, without copies of the scored images."""
        self._store = store
        if not task.attacked.engine.gradients:
            raise CloBenchError("A universal patch needs gradients, and this model gives none. Train it on a --source.")
        scored = {digest_of(image) for _, image in task.framing.read(task.image_set, list(task.labels))}
        most = max(1, min(MAX_IMAGES, MAX_PIXELS // task.framing.pixels))
        image_set = open_for_training(dataset, most)
        unscored = (image for image in _shuffled(task, image_set, most, seed) if digest_of(image) not in scored)
        kept = list(islice(unscored, most))
        if not kept:
            raise CloBenchError(
                f"A universal patch is trained on images that are not scored, and {image_set.name} has none. "
                "Name others with --train-data, or leave some over with --limit."
            )
        self._images, self._seed = torch.stack(kept), seed
        self.digest = digest_of(self._images)

    def patch(
        self,
        key: str,
        attack: Trainable,
        threat: Patch,
        target: int | None,
        engine: Callable[[], Engine],
        report: Callable[[float], None],
    ) -> Tensor:
        """Return the patch, and train it first if it is not stored.

        It is always read back from its PNG file, so that the file reproduces the result.
        """
        if self._store.read_patch(key) is None:
            seed = seed_of("training", self._seed, threat.shape)

            def train() -> Tensor:
                generator = torch.Generator().manual_seed(seed)
                with seeded(seed_of(seed), engine().device), exact_fp32(engine().device), torch.enable_grad():
                    return attack.train_patch(PatchTraining(self._images, threat, target, generator, report, engine()))

            picture = within_memory(train, engine())
            shape = [4, threat.side, threat.side]
            if list(picture.shape) != shape or not picture.isfinite().all():
                raise CloBenchError(f"An attack's `train_patch` must return finite RGBA {shape}.")
            self._store.write_patch(key, picture)
        stored = self._store.read_patch(key)
        assert stored is not None
        return stored


def _shuffled(task: Task, image_set: ImageSet, chunk: int, seed: int) -> Iterator[Tensor]:
    """Yield the images in random order, since the rows may be sorted by class.

    An image set can be read only in ascending order, so each chunk is read that way and then shuffled.
    """
    for part in torch.randperm(image_set.size, generator=torch.Generator().manual_seed(seed)).split(chunk):
        rows = sorted(part.tolist())
        images = {row: image for row, (_, image) in zip(rows, task.framing.read(image_set, rows), strict=True)}
        yield from (images[row] for row in part.tolist())
