"""Finds the image, the label and the split among the columns of a table or the keys of an item."""

import re
from collections.abc import Collection, Iterable, Sequence
from unicodedata import normalize

lazy import pandas as pd

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.splits import choose_split, split_mentioned, split_named

# Titles are listed best first, and compared as `title_of` spells them.
PATHS = (
    *("path", "filepath", "imagepath", "filename", "file", "image", "img", "imgpath", "relativepath", "relpath"),
    *("paths", "filepaths", "imagepaths", "filenames", "files", "images", "imagefile", "imagefilename", "fname"),
    *("imagename", "imgname", "imageid", "imgid", "idcode", "id", "name"),
)
PIXELS = ("pixelvalues", "image", "img", "images", "imgs", "x", "input", "inputs", "data", "jpg", "png", "arr0")
LABELS = (
    *("label", "labels", "class", "classname", "target", "category", "synset", "targets", "finelabel"),
    *("classid", "classidx", "classindex", "labelid", "labelidx", "labelindex", "labelname", "categoryid"),
    *("wnid", "cls", "y", "predictionstring", "arr1"),
)
EARLIER_LABELS = LABELS[:7]
TRUE_LABEL = re.compile(
    r"((true|groundtruth|gt|actual|correct|original|orig|clean)(label|class|target|category)s?|groundtruth|ytrue)"
    r"(id|idx|index|name)?"
)
SPLITS = ("split", "partition")
MAYBE_SPLITS = ("subset", "set", "dataset", "usage", "phase", "stage", "mode", "fold", "splitname", "datasplit")
YES, NO = ("1", "true", "yes", "y"), ("0", "false", "no", "n")


def title_of(name: object) -> str:
    """Spell a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFKC", str(name))).casefold()


def find_column(names: Collection[object], wanted: Iterable[str], where: object) -> int | None:
    """Return the position of the column with the first of the `wanted` titles, or None."""
    titles = list(map(title_of, names))
    title = next((title for title in wanted if title in titles), None)
    if title and titles.count(title) > 1:
        raise CloBenchError(f"{where} has two columns named {title}. Rename or remove one.")
    return titles.index(title) if title else None


def label_column(names: Sequence[object], where: object) -> int | None:
    """Return the position of the true labels. In data for attacks, `target` is the class to aim at instead."""
    found = find_column(names, [*filter(TRUE_LABEL.fullmatch, map(title_of, names)), *LABELS], where)
    if found is not None and title_of(names[found]) in ("target", "targets"):
        for other in (name for name in names if name != names[found] and title_of(name) in LABELS):
            raise CloBenchError(
                f"{where} has both {names[found]} and {other}, and either could be the true class. "
                "Rename the one that is to `label`."
            )
    return found


def may_name_splits(name: object) -> bool:
    """Tell whether a column's title alone suggests that it holds splits."""
    return title_of(name) in SPLITS + MAYBE_SPLITS or _flagged_split(name) is not None


def splits_in(table: pd.DataFrame, where: object) -> pd.Series | None:
    """Return each row's split from a table of text without its images and labels, or None if no column holds it."""
    if (position := find_column(table.columns, SPLITS, where)) is not None:
        return split_names(table.iloc[:, position])
    flags = {split: cells for name, cells in table.items() if (split := _flagged_split(name)) and _is_flag(cells)}
    found = [split_names(cells) for name, cells in table.items() if _holds_splits(name, cells)]
    if flags:
        marked = pd.Series("test" if "train" in flags else "train", table.index, name="is_" + next(iter(flags)))
        for split, cells in flags.items():
            marked[cells.str.casefold().isin(YES)] = split
        found.append(marked)
    for other in found[1:]:
        if not other.map(split_named).equals(found[0].map(split_named)):
            raise CloBenchError(f"{where} has splits in both {found[0].name} and {other.name}. Rename one to `split`.")
    return found[0] if found else None


def split_names(cells: pd.Series) -> pd.Series:
    """Strip punctuation from the names, so that a stray full stop does not put a row in a split of its own."""
    return cells.str.normalize("NFKC").str.strip(" .,;:")


def rows_of_split(
    splits: pd.Series | None, split: str | None, where: object, earlier_rules: bool = False
) -> tuple[str | None, list[int] | None]:
    """Choose a split, by default a held-out one, and return its name and positions. None stands for all rows."""
    names = [] if splits is None else sorted(splits.unique())
    if splits is not None and "" in names:
        raise CloBenchError(f"{where}, {splits.index.name or 'row'} {(splits == '').idxmax()}: the split is empty.")
    if not split and len(names) < 2 and (earlier_rules or "train" not in map(split_mentioned, names)):
        return None, None
    chosen = choose_split(names, split, where)
    meanings = {name: (None if earlier_rules else split_named(name)) or name.casefold() for name in names}
    assert splits is not None
    return chosen, (splits.map(meanings) == meanings[chosen]).to_numpy().nonzero()[0].tolist()


def _holds_splits(name: object, cells: pd.Series) -> bool:
    values = [value for value in cells.unique() if value]
    if title_of(name) in MAYBE_SPLITS:
        return any(map(split_mentioned, values))
    return bool(values) and all(map(split_named, values))


def _flagged_split(name: object) -> str | None:
    """Return the split that a column such as fastai's `is_valid` marks."""
    return split_named(re.sub(r"^is|image$", "", title_of(name)))


def _is_flag(cells: pd.Series) -> bool:
    return bool(cells.str.casefold().isin(YES + NO).all())
