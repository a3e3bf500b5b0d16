"""Tells apart the Python objects that may be given as a data set."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data import arrays, hugging_face, loaders, memory, streams, tables
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.splits import (
    HELD_OUT_SPLITS,
    SYNONYMS,
    MissingSplit,
    Unlabelled,
    choose_split,
    narrowed,
    with_split,
)

FORMS = "Give a name, a path, a pair (images, labels), a Dataset, a DataLoader or a DataFrame."


def open_object(dataset: Any, split: str | None, earlier_rules: bool = False) -> ImageSet:
    """Open a data set that is held in memory, or one split of it."""
    if hugging_face.is_dataset(dataset):
        return hugging_face.open_hugging_face(dataset, split)
    if hasattr(dataset, "iloc") and hasattr(dataset, "columns"):
        return tables.open_frame(dataset, split)
    if isinstance(dataset, Mapping) and dataset and all(isinstance(key, str) for key in dataset):
        has_splits = any(key.casefold() in SYNONYMS for key in dataset) or hugging_face.is_dataset_dict(dataset)
        return _open_split(dataset, split) if has_splits else arrays.open_arrays(dataset, split)
    if split:
        raise MissingSplit(f"A {type(dataset).__name__} has no splits. Leave out --split.")
    if isinstance(dataset, DataLoader):
        return loaders.open_loader(dataset)
    is_pair = isinstance(dataset, tuple | list) and len(dataset) == 2
    if is_pair and (isinstance(dataset, tuple) or getattr(dataset[0], "ndim", 0) > 2):  # a list may hold two items
        return memory.open_tensors(dataset[0], dataset[1], earlier_rules)
    if hasattr(dataset, "ndim"):
        raise CloBenchError(f"A {type(dataset).__name__} alone has no labels. {FORMS}")
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
        return memory.open_dataset(dataset, earlier_rules)
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        raise CloBenchError(f"A {type(dataset).__name__} can be read only once. Give list(...) of it.")
    if isinstance(dataset, Iterable):
        return streams.open_stream(dataset, memory.parts_of, memory.naming_of(dataset))
    raise CloBenchError(f"A {type(dataset).__name__} is not a data set. {FORMS}")


def _open_split(splits: Mapping[str, Any], split: str | None) -> ImageSet:
    """Open one entry of a DatasetDict or a dictionary of splits, by default the first held-out one with labels."""
    chosen = choose_split(list(splits), split, f"The {type(splits).__name__}")
    try:
        image_set = narrowed(partial(open_object, splits[chosen]), chosen)
    except Unlabelled:
        for name in () if split else HELD_OUT_SPLITS:
            with suppress(MissingSplit):
                return _open_split(splits, name)
        raise
    return replace(image_set, name=with_split(image_set.name.partition("/")[0], chosen))
