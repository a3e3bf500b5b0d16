"""Reads a data set from a table of image paths and labels: a label list or a DataFrame."""

import os
import re
from dataclasses import replace
from functools import partial
from numbers import Number
from pathlib import Path

lazy import pandas as pd

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data import columns, imagenet
from robustbench_clo.data.image_set import ImageSet, from_names
from robustbench_clo.data.images import read_files
from robustbench_clo.data.lists import NotAList, read_list
from robustbench_clo.data.locating import Locator
from robustbench_clo.data.memory import open_tensors
from robustbench_clo.data.splits import split_mentioned, split_named, with_split

NOT_LABELS = re.compile(r".*(pred|prob|score|conf|target|width|height|size|weight|url|index).*")
"""A column beside the paths is taken for their labels under any title but these."""
ROW_NUMBERS = re.compile(r"|unnamed\d+")
FLOAT = re.compile(r"\d+[.,]0+|\d([.,]\d+)?[eE]\+\d+")


def open_list(file: Path, split: str | None, earlier_rules: bool = False, within: Path | None = None) -> ImageSet:
    """Open a label list, or the rows of one split if it marks splits. `within` keeps only one folder's images."""
    image_set = _open_table(read_list(file), file, file.parent, split, earlier_rules, within)
    return replace(image_set, name=file.name + image_set.name)


def open_frame(frame: pd.DataFrame, split: str | None) -> ImageSet:
    """Open a DataFrame of labels and of images, or of their paths from the current folder."""
    where, wanted = "The DataFrame", (*columns.PIXELS[:3], *columns.PATHS)
    if columns.find_column(frame.columns, wanted, where) is None and frame.index.name:
        frame = frame.reset_index()
    frame = frame.reset_index(drop=True).rename_axis("row")
    position = columns.find_column(frame.columns, wanted, where)
    if position is None or frame.empty or isinstance(frame.iloc[0, position], str | Path | Number):
        image_set = _open_table(_as_text(frame), where, Path.cwd(), split)
        return replace(image_set, name="DataFrame" + image_set.name)
    if (label := columns.label_column(list(frame.columns), where)) is None:
        raise CloBenchError(f"{where} needs a column named label. It has: {', '.join(map(str, frame.columns))}.")
    marks = frame.loc[:, list(map(columns.may_name_splits, frame.columns))]
    split, rows = columns.rows_of_split(columns.splits_in(_as_text(marks), where), split, where)
    chosen = frame if rows is None else frame.iloc[rows]
    return replace(open_tensors(chosen.iloc[:, position], chosen.iloc[:, label]), name=with_split("DataFrame", split))


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Spell each cell as a list would, with nothing for a missing value and 0 or 1 for a truth value."""

    def text(cell: object) -> str:
        return str(int(cell)) if isinstance(cell, bool) else str(cell).strip()

    return frame.astype(object).map(text, na_action="ignore").fillna("").astype(str)


def _open_table(
    table: pd.DataFrame,
    where: str | Path,
    folder: Path,
    split: str | None,
    earlier_rules: bool = False,
    within: Path | None = None,
) -> ImageSet:
    """Open a table of text. The image set's name is only the part that tells the split."""
    paths, labels, splits = paths_labels_and_splits(table, where, earlier_rules)
    split, rows = columns.rows_of_split(splits, split, where, earlier_rules)
    if rows is not None:
        paths, labels = paths.iloc[rows], labels.iloc[rows]
    place = f"{where}, {table.index.name}"
    for line in paths.index[(paths == "") | (labels == "")]:
        raise CloBenchError(f"{place} {line}: a cell is empty. Fill it in or remove the row.")
    labels = _plain_numbers(labels)
    if not earlier_rules:
        labels = imagenet.as_synsets(table, paths, labels, folder, where)
    locator = Locator(folder, split if split_mentioned(split or "") else Path(where).stem)
    base = locator.base_of(paths.iloc[0]) or "" if len(paths) else ""
    files, names, labelled = [], [], dict[str, str]()
    for line, path, label in zip(paths.index, paths, labels, strict=True):
        if (file := locator.find(base, path)) is None:
            raise CloBenchError(f"{place} {line}: there is no image {path!r}. Paths start from {folder / base}.")
        if labelled.setdefault(file, label) != label:
            raise CloBenchError(f"{place} {line}: {path!r} has the label {labelled[file]!r} above. Keep one row.")
        if within is None or is_within(folder, file, within):
            files.append(file)
            names.append(label)
    classes, indices = from_names(names)
    read = partial(read_files, folder, files)
    return ImageSet(with_split("", split), len(files), indices.__getitem__, read, classes, numbered=False)


def is_within(start: Path, path: str, folder: Path) -> bool:
    """Tell whether a path from `start` leads below a folder, even if it ends in a link to elsewhere."""
    return os.path.normpath(path if path.startswith("/") else f"{start}/{path}").startswith(f"{folder}{os.sep}")


def paths_labels_and_splits(
    table: pd.DataFrame, where: object, earlier_rules: bool = False
) -> tuple[pd.Series, pd.Series, pd.Series | None]:
    """Return the columns of a table that name the images, their classes and any splits."""
    if (position := columns.find_column(table.columns, columns.PATHS, where)) is None:
        raise NotAList(f"{where} needs the columns path and label. It has: {', '.join(map(str, table.columns))}.")
    paths = table.iloc[:, position].str.replace(r"^(\d+)\.0$", r"\1", regex=True)  # ids that became floats
    others = table.drop(columns=paths.name)
    names = list(others.columns)
    if earlier_rules:
        position = columns.find_column(names, columns.EARLIER_LABELS, where)
    else:
        position = columns.label_column(names, where)
    if position is None:
        return paths, *_untitled_labels(others, where)
    rest = others.drop(columns=names[position])
    if earlier_rules:
        rest = rest.loc[:, [columns.title_of(name) == "split" for name in rest.columns]]
    return paths, others.iloc[:, position], columns.splits_in(rest, where)


def _untitled_labels(table: pd.DataFrame, where: object) -> tuple[pd.Series, pd.Series | None]:
    """Return labels and splits where the labels are the only other column, or one-hot with a column for each class."""
    table = table.loc[:, [not ROW_NUMBERS.fullmatch(columns.title_of(name)) for name in table.columns]]
    is_split = [
        columns.may_name_splits(name) and not split_named(str(name)) for name in table.columns
    ]  # a train may be a class
    splits, table = columns.splits_in(table.loc[:, is_split], where), table.loc[:, [not each for each in is_split]]
    if table.shape[1] == 1 and not NOT_LABELS.fullmatch(columns.title_of(table.columns[0])):
        return table.iloc[:, 0], splits
    marks = pd.DataFrame({at: _plain_numbers(cells).str.casefold() for at, (_, cells) in enumerate(table.items())})
    ones, zeros = marks.isin(columns.YES), marks.isin(columns.NO)
    if table.shape[1] < 2 or not (ones | zeros).any().all():
        raise NotAList(
            f"{where} needs a header row with the columns path and label. Beside the images it has: "
            f"{', '.join(map(str, table.columns[:20])) or 'nothing'}. Rename the column of true classes to `label`."
        )
    for line in ones.index[(ones.sum(axis="columns") != 1) | ~(ones | zeros).all(axis="columns")]:
        raise CloBenchError(
            f"{where}, {table.index.name} {line}: one class must have a 1 and the others 0. "
            "Correct the row, or give the true classes in a column named `label`."
        )
    return ones.idxmax(axis="columns").map(lambda at: str(table.columns[at])), splits


def _plain_numbers(cells: pd.Series) -> pd.Series:
    """Spell whole numbers plainly: spreadsheets write 3 as 3.0, and numpy as 3.000e+00."""

    def plain(cell: str) -> str:
        if FLOAT.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
            return str(int(number))
        return cell

    return cells.map({cell: plain(cell) for cell in cells.unique()}).astype(str)
