"""Reads the objects of Hugging Face's `datasets`, and the folders that their `save_to_disk` writes."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data import columns
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.memory import open_dataset
from robustbench_clo.data.parquet import labelled, marked_split
from robustbench_clo.data.splits import with_split
from robustbench_clo.data.values import reader


def is_saved(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote this folder."""
    has = {name for name in ("dataset_dict.json", "dataset_info.json", "state.json") if (folder / name).is_file()}
    return "dataset_dict.json" in has or len(has) == 2


def load_saved(folder: Path) -> Any:
    """Load a saved Dataset or DatasetDict. Its files are Arrow tables and JSON, which run no code."""
    with explained(f"{folder} needs Hugging Face's datasets", "Run `pip install datasets`."):
        datasets = import_module("datasets")
    with explained(f"{folder} cannot be read as a saved data set"):
        return datasets.load_from_disk(str(folder))


def is_dataset(dataset: Any) -> bool:
    """Tell whether this is a `datasets.Dataset`."""
    return _is_a(dataset, "Dataset")


def is_dataset_dict(dataset: Any) -> bool:
    """Tell whether this is a `datasets.DatasetDict`."""
    return _is_a(dataset, "DatasetDict")


def _is_a(dataset: Any, name: str) -> bool:
    """Go by the names of its classes, since the library is slow to import and may be missing."""
    return any(kind.__module__.startswith("datasets.") and kind.__name__ == name for kind in type(dataset).__mro__)


def open_hugging_face(dataset: Any, split: str | None) -> ImageSet:
    """Open a Dataset. Its labels are read without decoding an image, unless a transform may change them."""
    where, names, table = "The Dataset", list(dataset.features), dataset.with_format("arrow")
    marks = [name for name in names if columns.may_name_splits(name)]
    split, rows = marked_split(table.select_columns(marks)[:] if marks else None, split, where)
    if rows is not None:
        dataset, table = dataset.select(rows), table.select(rows)
    name = with_split("Dataset", split)
    if dataset.format["type"] == "custom":
        return replace(open_dataset(dataset), name=name)
    encoded = [name for name in names if type(dataset.features[name]).__name__ == "Image"]
    images = encoded or names
    image = 0 if len(encoded) == 1 else columns.find_column(images, (*columns.PIXELS, *columns.PATHS), where)
    if image is None or (label := columns.label_column(names, where)) is None:
        raise CloBenchError(f"{where} needs the columns image and label. It has: {', '.join(names)}.")
    cells, classes = table.select_columns(images[image]), getattr(dataset.features[names[label]], "names", None)
    labels = table.select_columns(names[label])[:][0].to_pylist()
    return labelled(name, labels, classes, reader(lambda row: cells[row][0].to_pylist()[0], len(labels)))
