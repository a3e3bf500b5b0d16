"""Parses a label list, which is a text file with a line for each image, into a table of text."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

lazy import pandas as pd

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data import imagenet
from robustbench_clo.data.columns import LABELS, PATHS, TRUE_LABEL, title_of
from robustbench_clo.data.images import is_image_name
from robustbench_clo.data.labels import SYNSET
from robustbench_clo.data.splits import Unlabelled

SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = (",", ";", "\t", "|", " ")
HEAD = 20
"""The header and the delimiter are looked for in this many rows."""

type Line = tuple[int, list[str]]
"""A row's line number and cells."""


class NotAList(Unlabelled):
    """The file has no columns of images and labels."""


def read_list(file: Path) -> pd.DataFrame:
    """Read a list's cells as text under their titles, with the line numbers as the index."""
    if file.name == imagenet.GROUND_TRUTH:
        return imagenet.read_ground_truth(file)
    # pandas.read_csv would lose the line numbers, and take the surplus cells of a row for an index.
    with explained(f"{file} cannot be read", "Save it as CSV in UTF-8."):
        heads = {delimiter: list(islice(_lines(file, delimiter), HEAD)) for delimiter in DELIMITERS}
        delimiter, skipped, titles = _header(heads) or _layout_without_header(file, heads)
        numbers, columns = [], [list[str]() for _ in titles]
        for line, cells in islice(_lines(file, delimiter), skipped, None):
            if delimiter == " " and len(cells) > len(titles) == 2:
                cells = _path_and_label(cells)
            if any(cells[len(titles) :]):
                raise CloBenchError(
                    f"{file}, line {line}: more cells than columns. Quote cells that hold the delimiter."
                )
            numbers.append(line)
            for column, cell in zip(columns, cells + [""] * len(titles), strict=False):
                column.append(cell)
    table = pd.DataFrame(dict(enumerate(columns)), pd.Index(numbers, name="line"), dtype=str)
    return table.set_axis(titles, axis="columns")


def _lines(file: Path, delimiter: str) -> Iterator[Line]:
    with file.open(encoding="utf-8-sig") as text:
        lines = (re.sub(r"\s+", " ", line).strip() for line in text) if delimiter == " " else text
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        yield from ((reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip())


def _header(heads: dict[str, list[Line]]) -> tuple[str, int, list[str]] | None:
    """Return the delimiter, the number of rows down to the header, and its titles. Rows above it are a caption."""
    for needs_label in True, False:
        for delimiter, rows in heads.items():
            for position, (_, cells) in enumerate(rows):
                titles = list(map(title_of, cells))
                if any(map(is_image_name, cells)) and not needs_label:
                    break
                has_label = any(title in LABELS or TRUE_LABEL.fullmatch(title) for title in titles)
                # A caption such as "Image class list" is no header, though its words are titles.
                below = [len(cells) for _, cells in rows[position + 1 : position + 2]]
                is_wide = len(cells) > 1 and below == [len(cells)] and not any(map(is_image_name, cells))
                fits = has_label and (delimiter != " " or is_wide) if needs_label else is_wide and delimiter != " "
                if fits and set(titles) & set(PATHS):
                    return delimiter, position + 1, cells
    return None


def _layout_without_header(file: Path, heads: dict[str, list[Line]]) -> tuple[str, int, list[str]]:
    """Recognise lines of a path and a label, and Tiny-ImageNet's, where a box follows them."""
    for delimiter, rows in heads.items():
        lines = [_path_and_label(cells) if delimiter == " " else _without_empty_end(cells) for _, cells in rows]
        start = next((at for at, cells in enumerate(lines) if is_image_name(cells[0])), None)
        if start is None:
            continue
        # The rows above the first image are captions, unless they could be rows that lack an extension.
        labels = {cells[1] for cells in lines[start:] if len(cells) == 2}
        above = (cells for cells in lines[:start] if len(cells) == 2)
        if any(label in labels or label.isdecimal() or (file.parent / path).is_file() for path, label in above):
            continue
        first, titles = lines[start], ["path", "label"]
        if len(first) == 2:
            return delimiter, start, titles
        if len(first) > 2 and SYNSET.fullmatch(first[1]):
            return delimiter, start, titles + [""] * (max(map(len, lines)) - 2)
    for delimiter, rows in heads.items():  # names without an image's extension
        if rows and all(len(cells) == 2 for _, cells in rows):
            return delimiter, 0, ["path", "label"]
    raise NotAList(f"{file} needs a header row with the columns path and label.")


def _path_and_label(words: Sequence[str]) -> list[str]:
    """Part a line as Caffe writes it, where the path may hold spaces."""
    end = next((at + 1 for at, word in enumerate(words) if is_image_name(word)), max(1, len(words) - 1))
    return _without_empty_end([" ".join(words[:end]), " ".join(words[end:])])


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=1)]
