"""Finds the image files that a table names, also by ids without an extension or a folder."""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from unicodedata import normalize

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.images import is_image_name
from robustbench_clo.data.splits import split_mentioned, split_named

BELOW = ("[!.]*/", "[!.]*/[!.]*/", "ILSVRC/Data/CLS-LOC/*/", "GTSRB/Final_Test/Images/")
LIST_FOLDERS = re.compile(r"meta|metadata|lists?|labels?|annotations?|splits?", re.IGNORECASE)


class Locator:
    """Looks for a table's images from its `folder`. `split` is the split that the table's name or rows stand for."""

    def __init__(self, folder: Path, split: str | None) -> None:
        self._folder, self._split = folder, split_mentioned(split or "")
        self._stems = cache(_images_by_stem)

    def base_of(self, path: str) -> str | None:
        """Return the one folder from which the path leads to an image, as a prefix for `find`, or None."""
        if self.find("", path):
            return ""
        searches = [("", pattern) for pattern in BELOW]
        if LIST_FOLDERS.fullmatch(self._folder.name):
            searches += [("..", "."), ("..", "[!.]*/")]
        elif self._folder.parent.name.startswith("ILSVRC2012_devkit"):
            searches += [("../..", "[!.]*/")]
        bases = (
            f"{each.relative_to(self._folder).as_posix()}/"
            for start, pattern in searches
            for each in ([self._folder / start] if pattern == "." else (self._folder / start).glob(pattern))
        )
        found = sorted(base for base in bases if self.find(base, path))
        if self._split == "train":  # competitions number their training and test images alike
            found = [base for base in found if split_mentioned(base) in ("train", None)]
        if len(found) > 1 and self._split:
            named = [base for base in found if split_mentioned(base) == self._split]
            found = [base for base in named if split_named(base)] or named or found
        if len({(self._folder / base).resolve() for base in found}) > 1:
            raise CloBenchError(
                f"The image {path!r} is in both {self._folder / found[0]} and {self._folder / found[1]}. "
                "Write the folder into the paths, or move the list into the folder that it describes."
            )
        return found[0] if found else None

    def find(self, base: str, path: str) -> str | None:
        """Return the file that a path means below `base`, relative to the folder, or None."""
        # macOS stores accents decomposed, and a list may come from another system than its files.
        spellings = [
            base + each.replace("\\", "/")
            for each in dict.fromkeys((path, normalize("NFC", path), normalize("NFD", path)))
        ]
        for name in spellings:
            if os.path.isfile(os.path.join(self._folder, name)):  # noqa: PTH113, PTH118 (pathlib takes twice as long)
                return name
        for name in () if is_image_name(path) else spellings:
            parent, slash, stem = name.rpartition("/")
            if files := self._stems(self._folder / (parent + slash)).get(stem):
                if len(files) > 1:
                    raise CloBenchError(f"{path!r} could be {' or '.join(sorted(files))}. Add the extension to it.")
                return parent + slash + files[0]
        return None


def _images_by_stem(folder: Path) -> dict[str, list[str]]:
    stems = defaultdict(list)
    for file in folder.glob("[!.]*"):
        if is_image_name(file.name):
            stems[file.stem].append(file.name)
    return stems
