"""Reads parquet files in the Hugging Face layout: an image struct, a label, and class names in the schema."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.cifar import CIFAR100
from robustbench_clo.data.image_set import HELD_OUT_SPLITS, ImageSet, Unlabelled, choose_split, from_names
from robustbench_clo.data.images import decode

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "labels", "fine_label")
COUNTED_SHARD = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)")
NUMBERED_SHARD = re.compile(r"(.*?(?:part|shard)[-_.]?)(\d+)|(|.*\D)(0\d+|\d{1,3})$")


def find_parquet(folder: Path, split: str | None) -> list[Path]:
    """List a split's shards, in the folder or one level below. The list is empty if there are no parquet files."""
    files = sorted(folder.glob("[!.]*.parquet")) or sorted(folder.glob("[!.]*/[!.]*.parquet"))
    names = "|".join(("train", *HELD_OUT_SPLITS, re.escape(split or "train")))
    splits: dict[str, list[Path]] = {}
    for file in files:
        words = re.findall(rf"(?<![a-z])(?:{names})(?![a-z])", file.relative_to(folder).as_posix(), re.IGNORECASE)
        if words:
            splits.setdefault(words[-1], []).append(file)
    if files and (splits or split):
        files = splits[choose_split(list(splits), split, folder)]
    if len({file.parent for file in files}) > 1:
        raise CloBenchError(f"{folder} holds parquet files in several subfolders. Name the one that you mean.")
    _require_all_shards(files)
    return files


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


def open_parquet(name: str, files: Sequence[Path], label_columns: Sequence[str] = LABEL_COLUMNS) -> ImageSet:
    """Open parquet shards as one image set, with labels from the first of `label_columns` that they have."""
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
    if classes and tuple(corrected := ["crab" if each == "cra" else each for each in classes]) == CIFAR100:
        classes = corrected  # the hub's copy misspells it
    named = bool(labels) and all(isinstance(label, str) for label in labels)
    if named:
        classes, labels = from_names(labels)
    for row, label in enumerate(labels):
        if not isinstance(label, int) or label < 0 or (classes and label >= len(classes)):
            raise Unlabelled(f"Row {row} of {name} has the label {label!r}. Choose a labelled split with --split.")
    return ImageSet(name, len(labels), labels.__getitem__, partial(_read, files, image_column), classes, not named)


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
