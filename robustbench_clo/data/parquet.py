"""Reads parquet files in the Hugging Face layout: an image struct, a label, and class names in the schema."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data import columns
from robustbench_clo.data.cifar import CIFAR100
from robustbench_clo.data.image_set import ImageSet, from_names
from robustbench_clo.data.images import decode
from robustbench_clo.data.splits import HELD_OUT_SPLITS, Unlabelled, choose_split, with_split
from robustbench_clo.data.values import as_index

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "labels", "fine_label")
COUNTED_SHARD = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)")
NUMBERED_SHARD = re.compile(r"(.*?(?:part|shard)[-_.]?)(\d+)|(|.*\D)(0\d+|\d{1,3})$")


def find_parquet(folder: Path, split: str | None) -> list[Path]:
    """List a split's shards, in the folder or one level below. The list is empty if there are no parquet files."""
    files, splits = _shards(folder, split)
    if files and (splits or split):
        files = splits[choose_split(list(splits), split, folder)]
    if len({file.parent for file in files}) > 1:
        raise CloBenchError(f"{folder} holds parquet files in several subfolders. Name the one that you mean.")
    _require_all_shards(files)
    return files


def unsplit_shards(folder: Path, split: str | None) -> list[Path]:
    """List the folder's shards if none of their names tells a split, which a column may then do."""
    return [] if _shards(folder, split)[1] else find_parquet(folder, None)


def _shards(folder: Path, split: str | None) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return all shards, and those of each split that their names tell."""
    files = sorted(folder.glob("[!.]*.parquet")) or sorted(folder.glob("[!.]*/[!.]*.parquet"))
    names = "|".join(("train", *HELD_OUT_SPLITS, re.escape(split or "train")))
    splits: dict[str, list[Path]] = {}
    for file in files:
        words = re.findall(rf"(?<![a-z])(?:{names})(?![a-z])", file.relative_to(folder).as_posix(), re.IGNORECASE)
        if words:
            splits.setdefault(words[-1], []).append(file)
    return files, splits


def _require_all_shards(files: Sequence[Path]) -> None:
    """Check that no shard is missing, as far as names such as `00001-of-00003`, `0001` or `part-1` show it."""
    series: dict[str, list[tuple[int, int | None]]] = defaultdict(list)
    for file in files:
        if found := COUNTED_SHARD.match(file.stem):
            series[found[1]].append((int(found[2]), int(found[3])))
        elif (found := NUMBERED_SHARD.match(file.stem)) and (found[1] or len(files) > 1):
            series[found[1] or found[3] or ""].append((int(found[2] or found[4]), None))
    for stem, shards in series.items():
        numbers, totals = {number for number, _ in shards}, {total for _, total in shards}
        if len(totals) > 1 or (None not in totals and len(numbers) < len(shards)):
            raise CloBenchError(f"{files[0].parent} mixes parquet shards of several downloads. Keep those of one.")
        total = totals.pop()
        first = int(0 not in numbers and (total is None or total in numbers))
        last = max(numbers) if total is None else first + total - 1
        if (missing := next((at for at in range(first, last + 1) if at not in numbers), None)) is not None:
            raise CloBenchError(
                f"{files[0].parent} lacks shard {missing} of {stem}*.parquet, so it is not the whole data set. "
                "Fetch the missing shards, or name one parquet file to score that alone."
            )


def open_own_parquet(name: str, files: Sequence[Path], split: str | None, has_splits: bool = True) -> ImageSet:
    """Open a user's shards by the titles that a label list may have, and one split if a column marks splits."""
    with explained(f"{files[0]} cannot be read as parquet"):
        names = pq.read_schema(files[0]).names
        marks = list(filter(columns.may_name_splits, names)) if has_splits else []
        split, rows = marked_split(pq.read_table(list(files), columns=marks) if marks else None, split, name)
    label = columns.label_column(names, files[0])
    return open_parquet(with_split(name, split), files, LABEL_COLUMNS if label is None else [names[label]], rows)


def marked_split(marks: pa.Table | None, split: str | None, where: object) -> tuple[str | None, list[int] | None]:
    """Choose a split from those columns of an Arrow table that may mark splits, and return its name and rows."""
    splits = (
        None
        if marks is None
        else columns.splits_in(marks.to_pandas(ignore_metadata=True).astype(str).fillna(""), where)
    )
    return columns.rows_of_split(splits, split, where)


def open_parquet(
    name: str, files: Sequence[Path], label_columns: Sequence[str] = LABEL_COLUMNS, rows: Sequence[int] | None = None
) -> ImageSet:
    """Open parquet shards, or some rows of them, with labels from the first of `label_columns` that they have."""
    labels = []
    class_lists = []
    for file in files:
        with explained(f"{file} cannot be read as parquet"):
            schema = pq.read_schema(file)
            image_column = _column(file, schema.names, IMAGE_COLUMNS)
            label_column = _column(file, schema.names, label_columns)
            labels += pq.read_table(file, columns=[label_column])[0].to_pylist()
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            class_lists.append(info.get("features", {}).get(label_column, {}).get("names"))
    classes = class_lists[0]
    if any(other != classes for other in class_lists):
        raise CloBenchError(f"The parquet files of {name} list different classes. Keep one data set in a folder.")
    read = partial(_read, files, image_column)
    if rows is None:
        return labelled(name, labels, classes, read)
    return labelled(name, [labels[row] for row in rows], classes, lambda chosen: read([rows[row] for row in chosen]))


def labelled(
    name: str,
    labels: list[Any],
    classes: Sequence[str] | None,
    read: Callable[[Sequence[int]], Iterator[tuple[str, Image.Image]]],
) -> ImageSet:
    """Make an image set from a column of labels in the Hugging Face layout, where -1 stands for no label."""
    labels = [as_index(label, row) if isinstance(label, list | float) else label for row, label in enumerate(labels)]
    if classes and tuple(corrected := ["crab" if each == "cra" else each for each in classes]) == CIFAR100:
        classes = corrected  # the hub's copy misspells it
    named = bool(labels) and all(isinstance(label, str) for label in labels)
    if named:
        classes, labels = from_names(labels)
    for row, label in enumerate(labels):
        if not isinstance(label, int) or label < 0 or (classes and label >= len(classes)):
            raise Unlabelled(f"Row {row} of {name} has the label {label!r}. Choose a labelled split with --split.")
    return ImageSet(name, len(labels), labels.__getitem__, read, classes, not named, held=labels)


def _column(file: Path, present: Sequence[str], wanted: Sequence[str]) -> str:
    for name in wanted:
        if name in present:
            return name
    raise CloBenchError(f"{file} needs a column named {' or '.join(wanted)}. It has: {', '.join(present)}.")


def _read(files: Sequence[Path], column: str, rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
    """Stream the row groups that hold wanted rows, a few images at a time."""

    def wanted(start: int, count: int) -> Sequence[int]:
        return rows[bisect_left(rows, start) : bisect_left(rows, start + count)]

    group_start = 0
    for file in files:
        file_start = group_start
        fault = f"{file} cannot be read as parquet"
        with explained(fault), pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
            for group in range(parquet.num_row_groups):
                start, count = group_start, parquet.metadata.row_group(group).num_rows
                group_start += count
                for batch in parquet.iter_batches(64, [group], [column]) if wanted(start, count) else []:
                    for row in wanted(start, len(batch)):
                        name, cell = f"{file.name}#{row - file_start}", batch[0][row - start].as_py()
                        yield name, decode(BytesIO(cell["bytes"] if isinstance(cell, dict) else cell), name)
                    start += len(batch)
                    if start > rows[-1]:
                        return
