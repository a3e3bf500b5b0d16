"""Reads a data set from a folder with one subfolder per class, or with a label list."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

from PIL import Image

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.image_set import ImageSet, from_names
from robustbench_clo.data.images import USUAL_FORMATS, as_text, is_image_name, read_files
from robustbench_clo.data.listed import has_list, open_listed
from robustbench_clo.data.locating import LIST_FOLDERS
from robustbench_clo.data.splits import HELD_OUT_SPLITS, MissingSplit, Unlabelled, choose_split, split_named

IMAGE_FOLDER = re.compile(r"((train|test|val)[a-z]*[ _-]?)?(jpeg)?(images|imgs?|photos)", re.IGNORECASE)
SIDECARS = {".txt", ".json", ".xml", ".csv", ".npy"}


def open_folders(root: Path, split: str | None, earlier_rules: bool = False) -> ImageSet:
    """Open a folder of class folders or of listed images, or one split of a folder that holds several such folders."""
    folders = _subfolders(root)
    if not earlier_rules and _has_no_classes(folders) and (listed := open_listed(root, split)):
        return listed
    splits = [folder.name for folder in folders]
    only_splits = {name.casefold() for name in splits} <= {"train", *HELD_OUT_SPLITS}
    # "train" may also be a class, but then it holds images, not class folders.
    if split or (folders and only_splits) or any(_is_split(folder) for folder in folders):
        if not (only_splits or any(map(_subfolders, folders))):
            raise MissingSplit(f"{root} holds class folders, and no splits. Leave out --split.")
        root = root / choose_split(splits, split, root, synonyms=False)
        folders = _subfolders(root)
        is_flat = not folders or (not earlier_rules and _has_no_classes(folders))
        if is_flat and not earlier_rules and (listed := open_listed(root, None)):
            return listed
        if is_flat:
            raise Unlabelled(f"{root} has no class folders, so it is not a labelled split. Choose another --split.")
    elif not earlier_rules and len(named := [name for name in sorted(splits) if split_named(name)]) > 1:
        raise CloBenchError(f"{named[0]} and {named[1]} would be taken for classes. Name the splits train and test.")
    covered = [folder.resolve() for folder in folders]
    files = _images(root, (file for folder in sorted(folders) for file in _files_below(folder, covered)))
    if not files:
        raise CloBenchError(
            f"{root} has no class folders with images. The layout is FOLDER/class/image.jpg, "
            "or a list of paths and labels such as FOLDER/labels.csv."
        )
    classes, labels = from_names([as_text(file.partition("/")[0]) for file in files])
    empty = sorted({as_text(folder.name) for folder in folders} - set(classes))
    read = partial(read_files, root, files)
    image_set = ImageSet(root.name, len(files), labels.__getitem__, read, classes, numbered=False)
    return replace(image_set, empty_classes=empty, from_folders=True)


def open_unlabelled(root: Path) -> ImageSet | None:
    """Open a folder of images as one class. Return None if it holds subfolders, or labels of any kind."""
    if not root.is_dir() or _subfolders(root) or any(root.glob("*.parquet")) or has_list(root):
        return None
    names = _images(root, (file.name for file in root.iterdir() if not _hidden(file.name)))
    return ImageSet(root.name, len(names), lambda row: 0, partial(read_files, root, names)) if names else None


def _files_below(folder: Path, covered: list[Path]) -> Iterator[str]:
    """Yield the paths of the visible files below a folder, relative to the folder's parent.

    A link to a folder is followed only if it overlaps none of the folders `covered`, so that no image counts twice.
    """
    with explained(f"The folder {folder} cannot be read"):
        entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder) if not _hidden(entry.name))
    for name, is_folder in entries:
        if is_folder and (folder / name).is_symlink():
            real = (folder / name).resolve()
            if any(real.is_relative_to(other) or other.is_relative_to(real) for other in covered):
                continue
            covered.append(real)
        for path in _files_below(folder / name, covered) if is_folder else [name]:
            yield f"{folder.name}/{path}"


def _images(root: Path, files: Iterable[str]) -> list[str]:
    images = []
    for file in files:
        if is_image_name(file):
            images.append(file)
        elif PurePath(file).suffix.lower() not in SIDECARS:
            _refuse_broken_link(root / file)
            _refuse_misnamed_image(root / file)
    return sorted(images, key=lambda file: file.split("/"))


def _refuse_broken_link(path: Path) -> None:
    if not path.exists():  # it may have led to images
        raise CloBenchError(f"{path} is a link that leads nowhere. Repair or remove it.")


def _refuse_misnamed_image(file: Path) -> None:
    """Refuse an image with an unknown extension: it may be a misnamed download, or a backup that would count twice."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=USUAL_FORMATS):
        raise CloBenchError(f"{file} is an image without an image's extension. Rename or remove it.")


def _has_no_classes(folders: list[Path]) -> bool:
    """Tell whether subfolders are only such as `images` and `annotations`."""
    return all(IMAGE_FOLDER.fullmatch(each.name) or LIST_FOLDERS.fullmatch(each.name) for each in folders)


def _is_split(folder: Path) -> bool:
    return folder.name.casefold() in ("train", *HELD_OUT_SPLITS) and bool(_subfolders(folder))


def _subfolders(root: Path) -> list[Path]:
    with explained(f"The folder {root} cannot be read"):
        entries = [entry for entry in root.iterdir() if not _hidden(entry.name)]
        for entry in entries:
            _refuse_broken_link(entry)
        return [entry for entry in entries if entry.is_dir()]


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
