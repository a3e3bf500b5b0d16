"""The batch samplers. A batch depends only on the step and the seed, so a run can resume or go back at any step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from robustbench_clo.core.classes import interleave
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import cached, digest_of, key_of, seed_of
from robustbench_clo.data.images import checked_bytes
from robustbench_clo.hardness import as_array
from robustbench_clo.measures.images import order
from robustbench_clo.measures.names import IMAGE_MEASURES, measure_named

Scope = Literal["batch", "window", "dataset"]

WINDOW, START, GROWTH, EVERY = 8, 0.04, 1.9, 100
MAX_CHAIN = 10_000
"""The most images that chain order takes, since it compares every pair of them."""


class Curriculum(Sampler[list[int]], ABC):
    """The base class of curricula: a batch sampler whose batches depend only on the step and the seed.

    Each iteration over it gives the next epoch, which has as many full batches as the images fill. A subclass
    implements `batch`.

    Args:
        size: The number of images.
        batch_size: The number of images in a batch.
        seed: The seed of all random choices.

    Example:
        >>> class InOrder(Curriculum):
        ...     def batch(self, step):
        ...         return torch.arange(self.batch_size) + step % len(self) * self.batch_size
        >>> list(InOrder(4, batch_size=2, seed=0))
        [[0, 1], [2, 3]]
    """

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        if not 1 <= batch_size <= size:
            raise CloBenchError(f"A batch of {batch_size} is out of range: give 1 to the {size} images that there are.")
        self.size, self.batch_size, self.seed, self._epoch = size, batch_size, seed, 0

    @abstractmethod
    def batch(self, step: int) -> Tensor:
        """Return the indices of the images for this step. Steps are counted from the start of the first epoch."""

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch that the next iteration gives, in order to resume a run."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self.size // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        first, self._epoch = self._epoch * len(self), self._epoch + 1
        for step in range(first, first + len(self)):
            yield self.batch(step).tolist()

    def _generator(self, *when: object) -> torch.Generator:
        return torch.Generator().manual_seed(seed_of(self.seed, *when))


class Shuffled(Curriculum):
    """The baseline without a curriculum, which shuffles the images anew in each epoch.

    Args:
        size: The number of images.
        batch_size: The number of images in a batch.
        seed: The seed of the shuffling.

    Example:
        >>> sampler = Shuffled(100, batch_size=32)
        >>> [len(batch) for batch in sampler]
        [32, 32, 32]
    """

    def __init__(self, size: int, batch_size: int = 128, seed: int = 0) -> None:
        super().__init__(size, batch_size, seed)
        self._batches = lru_cache(1)(self._shuffle)

    def batch(self, step: int) -> Tensor:
        return self._batches(step // len(self))[step % len(self)]

    def _shuffle(self, epoch: int) -> Tensor:
        drawn = torch.randperm(self.size, generator=self._generator("epoch", epoch))
        return drawn[: len(self) * self.batch_size].view(len(self), -1)


class DeepCLO(Shuffled):
    """The Deep-CLO curriculum, which shuffles the images, sorts them by an image measure and cuts them into batches.

    Args:
        images: The training images [n, 3, height, width], as uint8 or in [0, 1].
        measure: The name of an image measure, such as "mi", "entropy" or "ssim".
        batch_size: The number of images in a batch.
        seed: The seed of the shuffling.
        scope: What is sorted at a time: one "batch", a "window" of batches, or the whole "dataset".
        window: The number of batches in a window.
        chain: If true, each image is compared with the one chosen before it. Otherwise all are compared with the image
            of the lowest entropy.
        reverse: If true, the order is reversed. Otherwise the lowest entropy, or the most similar image, comes first.
        bins: The number of histogram bins. The default is the square root of the number of pixels.

    Example:
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> images, labels = torch.rand(64, 3, 32, 32), torch.arange(64) % 2
        >>> loader = DataLoader(TensorDataset(images, labels), batch_sampler=DeepCLO(images, "mi", batch_size=16))
        >>> len(list(loader))
        4
    """

    def __init__(
        self,
        images: Tensor,
        measure: str = "mi",
        batch_size: int = 128,
        seed: int = 0,
        *,
        scope: Scope = "window",
        window: int = WINDOW,
        chain: bool = False,
        reverse: bool = False,
        bins: int | None = None,
    ) -> None:
        super().__init__(len(images), batch_size, seed)
        images = checked_bytes(images)
        if scope not in get_args(Scope) or window < 1:
            raise CloBenchError(f"The scope is one of {', '.join(get_args(Scope))}, and a window is 1 batch or more.")
        self._images, self._window = images, min(len(self), {"batch": 1, "window": window, "dataset": len(self)}[scope])
        if chain and self._window * batch_size > MAX_CHAIN:
            raise CloBenchError(f"A chain takes up to {MAX_CHAIN:,} images. Use star order, or a smaller scope.")
        self.measure = measure_named(measure, IMAGE_MEASURES)
        self._order = partial(order, self.measure, chain=chain, reverse=reverse, bins=bins)
        self._order(images[:2])  # so that bad images or bins fail before training starts
        self._ranks = None
        if scope == "dataset":
            key = key_of("order", self.measure, chain, reverse, bins, digest_of(images))
            self._ranks = cached(key, lambda: self._order(images)).argsort()
        self._sorted_batches = lru_cache(1)(self._sort)

    def batch(self, step: int) -> Tensor:
        epoch, within = divmod(step, len(self))
        return self._sorted_batches(epoch, within // self._window)[within % self._window]

    def _sort(self, epoch: int, window: int) -> Tensor:
        rows = self._batches(epoch)[window * self._window :][: self._window].flatten()
        ranked = self._order(self._images[rows]).cpu() if self._ranks is None else self._ranks[rows].argsort()
        return rows[ranked].view(-1, self.batch_size)


class Paced(Curriculum):
    """A curriculum with fixed exponential pacing, which draws batches from a growing share of the easiest images.

    Step t draws from the easiest `start * growth ** (t // every)` of each class.

    Args:
        hardness: One number for each image, where higher is harder. None gives the control with a random order.
        labels: The class of each image.
        batch_size: The number of images in a batch.
        seed: The seed for drawing batches and breaking ties.
        start: The share of the images that is available at first.
        growth: The factor by which that share grows.
        every: The number of steps between increases.
        reverse: If true, the hardest images come first.

    Example:
        >>> sampler = Paced(torch.rand(1000), torch.arange(1000) % 10, batch_size=20)
        >>> sampler.available(0), sampler.available(100)
        (40, 76)
    """

    def __init__(
        self,
        hardness: Any,
        labels: Any,
        batch_size: int = 100,
        seed: int = 0,
        *,
        start: float = START,
        growth: float = GROWTH,
        every: int = EVERY,
        reverse: bool = False,
    ) -> None:
        labels = torch.from_numpy(np.unique(as_array(labels), return_inverse=True)[1])
        super().__init__(len(labels), batch_size, seed)
        if not (0 < start <= 1 and growth > 1 and every >= 1):
            raise CloBenchError("Pacing needs a start above 0 and up to 1, a growth above 1, and every ≥ 1.")
        values = torch.zeros(self.size) if hardness is None else torch.as_tensor(as_array(hardness))
        if values.shape != labels.shape or not values.isfinite().all():
            raise CloBenchError("Pacing needs one finite hardness value for each label.")
        self._start, self._growth, self._every = start, growth, every
        ranked = torch.randperm(self.size, generator=self._generator("ties"))  # many measures give ties
        ranked = ranked[values[ranked].argsort(descending=reverse, stable=True)]
        self.ranked, self._classes = interleave(ranked, labels), int(labels.max()) + 1

    def available(self, step: int) -> int:
        """Return how many of the easiest images this step draws from. They include at least one of each class."""
        stages = min(step // self._every, math.ceil(-math.log(self._start, self._growth)))
        return min(self.size, max(self._classes, math.ceil(round(self.size * self._start * self._growth**stages, 6))))

    def batch(self, step: int) -> Tensor:
        """Draw a batch from the available images. Images repeat only if there are too few to fill it."""
        pool = self.ranked[: self.available(step)]
        drawn = pool[torch.randperm(len(pool), generator=self._generator("step", step))[: self.batch_size]]
        return drawn.repeat(-(-self.batch_size // len(drawn)))[: self.batch_size]
