"""Reads a data set from a CSV of image paths and labels."""

import csv
import re
from functools import partial
from io import StringIO
from pathlib import Path
from unicodedata import normalize

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.image_set import ImageSet, choose_split, from_names
from robustbench_clo.data.images import read_files

PATH_COLUMNS = ("path", "filepath", "imagepath", "filename", "file", "image", "img")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "target", "category", "synset")

type Lines = list[tuple[int, list[str]]]
"""The line number and the cells of each row."""
type Pairs = list[tuple[int, str, str]]
"""The line number, the image's path and one other cell of each row."""


def open_csv(file: Path, split: str | None) -> ImageSet:
    """Open a CSV, or the rows of one split if it has a column `split`."""
    rows = _paths_and_labels(file)
    splits = {line: _split_name(name) for line, _, name in _titled_pairs(file, ("split",)) or []}
    if split or len(set(splits.values())) > 1:
        split = choose_split(sorted(set(splits.values())), split, file)
        rows = [row for row in rows if splits[row[0]].casefold() == split.casefold()]
    paths, names = [], []
    labelled: dict[str, str] = {}
    for line, path, label in rows:
        # macOS stores accents decomposed, and a CSV may come from another system than its files.
        spellings = path, normalize("NFC", path), normalize("NFD", path)
        found = (name for each in spellings if (file.parent / (name := each.replace("\\", "/"))).is_file())
        if (image := next(found, None)) is None:
            raise CloBenchError(f"{file}, line {line}: there is no image {path!r}. Paths start from the CSV's folder.")
        paths.append(image)
        names.append(re.sub(r"^(\d+)[.,]0+$", r"\1", label))  # spreadsheets write 3 as 3.0
        if labelled.setdefault(image, names[-1]) != names[-1]:
            raise CloBenchError(f"{file}, line {line}: {path!r} has the label {labelled[image]!r} above. Keep one row.")
    classes, labels = from_names(names)
    read = partial(read_files, file.parent, paths)
    set_name = f"{file.name}/{split}" if split else file.name
    return ImageSet(set_name, len(paths), labels.__getitem__, read, classes, numbered=False)


def _split_name(word: str) -> str:
    """Strip punctuation from a split's name, so that a stray full stop does not put a row in a split of its own."""
    return normalize("NFKC", word).strip(" .,;:")


def _paths_and_labels(file: Path) -> Pairs:
    """Read each row's path and label. A file of exactly two columns needs no header."""
    if (pairs := _titled_pairs(file, LABEL_COLUMNS)) is not None:
        return pairs
    for rows in _parses(file):
        if rows and all(len(cells) == 2 for _, cells in rows):
            return _pairs(file, rows, 0, 1, 2)
    raise CloBenchError(f"{file} needs a header row with the columns path and label.")


def _titled_pairs(file: Path, wanted: tuple[str, ...]) -> Pairs | None:
    """Read each row's path and its cell under one of the `wanted` titles. Return None if no header has both."""
    for rows in _parses(file):
        for position, (_, cells) in enumerate(rows[:20]):
            titles = [re.sub(r"[\W_]", "", cell).casefold() for cell in cells]
            columns = [[titles.index(name) for name in names if name in titles] for names in (PATH_COLUMNS, wanted)]
            if all(columns):
                for title in (titles[found[0]] for found in columns if titles.count(titles[found[0]]) > 1):
                    raise CloBenchError(f"{file} has two columns named {title}. Rename or remove one.")
                return _pairs(file, rows[position + 1 :], columns[0][0], columns[1][0], len(cells))
    return None


def _parses(file: Path) -> list[Lines]:
    """Parse the file once for each delimiter that it may use."""
    with explained(f"{file} cannot be read", "Save it as CSV in UTF-8."):
        lines = list(StringIO(file.read_text(encoding="utf-8-sig")))
        return [_rows(lines, delimiter) for delimiter in ",;\t"]


def _rows(lines: list[str], delimiter: str) -> Lines:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]


def _pairs(file: Path, rows: Lines, first: int, second: int, width: int) -> Pairs:
    for line, cells in rows:
        if len(cells) <= max(first, second) or not cells[first] or not cells[second]:
            raise CloBenchError(f"{file}, line {line}: a cell is empty. Fill it in or remove the row.")
        if any(cells[width:]):
            raise CloBenchError(f"{file}, line {line}: more cells than columns. Quote cells that hold the delimiter.")
    return [(line, cells[first], cells[second]) for line, cells in rows]
