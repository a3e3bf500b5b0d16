"""Reads a DataLoader as the images that it can give: each once, and in an order that repeats."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils import data

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.memory import Naming, naming_of, open_items, parts_of, relabels, unwrapped
from robustbench_clo.data.streams import open_stream

MAX_DRAWS_PER_ROW = 100


def open_loader(loader: data.DataLoader[Any]) -> ImageSet:
    """Open the rows of a loader's sampler, through its collate function if it has one of its own."""
    dataset: Any = loader.dataset
    collates = loader.collate_fn not in (data.default_collate, data.default_convert)

    def parts(item: Any) -> Sequence[Any]:
        if not collates:
            return parts_of(item)
        if loader.batch_sampler is None:
            return parts_of(loader.collate_fn(item))
        # In a batch of one, no image can depend on its neighbours.
        images, labels, *_ = parts_of(loader.collate_fn([item]))
        return images[0], labels[0]

    if isinstance(dataset, data.IterableDataset):
        return open_stream(dataset, parts, Naming() if collates else naming_of(dataset))
    rows = data.Subset(dataset, _rows(loader))
    naming = naming_of(rows)
    if collates and naming.names:
        changes = relabels(lambda row: parts_of(rows[row])[1], lambda row: parts(rows[row])[1], len(rows))
        naming = Naming() if changes else naming
    return open_items(type(unwrapped(dataset)).__name__, len(rows), lambda row: parts(rows[row]), naming)


def _rows(loader: data.DataLoader[Any]) -> Sequence[int]:
    """Return the rows that the sampler can draw. Shuffling, weights, ranks and `drop_last` are for training."""
    dataset: Any = loader.dataset
    batches: Any = loader.batch_sampler
    in_batches = batches is not None and type(batches) is not data.BatchSampler
    sampler: Any = batches if in_batches else loader.sampler if batches is None else batches.sampler
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.DistributedSampler:
        return range(len(dataset))
    if type(sampler) is data.WeightedRandomSampler:
        return np.flatnonzero(sampler.weights).tolist()
    if type(sampler) is data.SubsetRandomSampler:
        return sorted(set(map(int, sampler.indices)))

    def draw() -> list[int]:
        with explained("The DataLoader's sampler gives no row numbers", "Give the loader's Dataset instead."):
            drawn = chain.from_iterable(sampler) if in_batches else sampler
            return sorted(set(map(int, islice(drawn, MAX_DRAWS_PER_ROW * len(dataset)))))

    if (rows := draw()) != draw():
        raise CloBenchError("The DataLoader's sampler draws other images each time. Give its Dataset, or a Subset.")
    return rows
