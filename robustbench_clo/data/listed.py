"""Finds the label list of a folder whose images are not sorted into class folders."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data import imagenet, lists
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.images import is_image_name
from robustbench_clo.data.locating import LIST_FOLDERS, Locator
from robustbench_clo.data.splits import Unlabelled, choose_split, narrowed, split_mentioned
from robustbench_clo.data.tables import is_within, open_list, paths_labels_and_splits

LIKELY = re.compile(r"label|annotation|truth|solution|metadata|list", re.IGNORECASE)
NEVER = re.compile(r"submission|prediction|readme|licen[cs]e", re.IGNORECASE)
"""A competition's sample submission has the form of a label list, and made-up labels."""
PROBED = 50


def open_listed(folder: Path, split: str | None) -> ImageSet | None:
    """Open the folder's images with the labels of the one list that names them. Return None if no list does."""
    files, faults = _lists_of(folder)
    if not files and faults:
        raise Unlabelled(f"{folder} has no class folders, and no usable list of labels. {faults[0]}")
    if not files:
        return None
    own, splits = split_mentioned(folder.name), [split_mentioned(file.stem) for file in files]
    if any(splits) and (split or set(splits) != {own}):
        own = choose_split([each for each in set(splits) if each], split or (own if own in splits else None), folder)
        files, split = [file for file, each in zip(files, splits, strict=True) if each in (own, None)], None
    if len(files) > 1:
        raise CloBenchError(f"Both {files[0]} and {files[1]} label the images in {folder}. Give one as --dataset.")
    open_split = partial(open_list, files[0], within=folder)
    return open_split(split) if split or not own else narrowed(open_split, own)


def has_list(folder: Path) -> bool:
    """Tell whether a list names the folder's images."""
    return bool(_lists_of(folder)[0])


def _lists_of(folder: Path) -> tuple[list[Path], list[CloBenchError]]:
    """Return the folder's label lists, and the faults of files that might have been one."""
    files, faults = [], []
    for file in _candidates(folder):
        try:
            files += [file] if _names_images_in(file, folder) else []
        except lists.NotAList:
            continue
        except CloBenchError as fault:
            faults.append(fault)
    return files, faults


def _candidates(folder: Path) -> Iterator[Path]:
    """Yield the text files in the folder, and those near it whose names suggest that they describe it."""
    images = {file.stem for file in folder.glob("*") if is_image_name(file.name)}
    inside = [file for file in folder.glob("[!.]*") if file.stem not in images]  # the others describe one image
    near = [*folder.parent.glob("[!.]*"), *folder.parent.glob(f"ILSVRC2012_devkit*/data/{imagenet.GROUND_TRUTH}")]
    near += [file for each in (*inside, *near) if LIST_FOLDERS.fullmatch(each.name) for file in each.glob("[!.]*")]
    if folder.parent.name == "CLS-LOC":
        near += folder.parent.parent.parent.parent.glob("LOC_*_solution.csv")
    near = [
        file
        for file in near
        if folder.name in file.stem or LIKELY.search(file.stem) or split_mentioned(file.stem) or file.stem == "images"
    ]
    for file in sorted({*inside, *near}):
        if file.suffix.lower() in lists.SUFFIXES and not NEVER.search(file.stem) and file.is_file():
            yield file


def _names_images_in(file: Path, folder: Path) -> bool:
    """Tell whether a file is a label list and some of its rows, spread over all of it, name images in the folder."""
    if file.name == imagenet.GROUND_TRUTH:
        return any(folder.glob("ILSVRC2012_val_*"))
    paths, locator = paths_labels_and_splits(lists.read_list(file), file)[0], Locator(file.parent, file.stem)
    if paths.empty or (base := locator.base_of(paths.iloc[0])) is None:
        return False
    found = (locator.find(base, path) for path in [*paths.iloc[:: len(paths) // PROBED + 1], paths.iloc[-1]])
    return any(name and is_within(file.parent, name, folder) for name in found)
