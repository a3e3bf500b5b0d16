"""A folder with one subfolder per class."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from PIL import Image

from robustbench_clo.data.images import read_files
from robustbench_clo.data.source import HELD_OUT_SPLITS, MissingSplit, Source, choose_split, from_names
from robustbench_clo.errors import CloBenchError

# Formats that Pillow cannot open count as images too, so that they raise an error and do not vanish.
UNSUPPORTED_IMAGES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".svg"}
NOT_PHOTOS = {".pdf", ".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps", ".ico"}


def open_folders(root: Path, split: str | None) -> Source:
    folders = _subfolders(root)
    splits = [folder.name for folder in folders]
    only_splits = {name.casefold() for name in splits} <= {"train", *HELD_OUT_SPLITS}
    # "train" may also be a class, but then it holds images, not class folders.
    if split or (folders and only_splits) or any(_is_split(folder) for folder in folders):
        root = root / choose_split(splits, split, root)
        if not (folders := _subfolders(root)):
            raise MissingSplit(f"{root} has no class folders, so it is no labelled split. Choose another --split.")
    files = _images(file.relative_to(root) for folder in folders for file in folder.rglob("*"))
    if not files:
        raise CloBenchError(f"{root} has no class folders with images. The layout is FOLDER/class/image.jpg.")
    classes, labels = from_names([file.parts[0] for file in files])
    read = partial(read_files, root, [file.as_posix() for file in files])
    return Source(root.name, len(files), labels.__getitem__, read, classes, numbered=False)


def open_unlabelled(root: Path) -> Source | None:
    """A folder that holds images and no further folders or parquet files; else None."""
    if not root.is_dir() or _subfolders(root) or any(root.glob("*.parquet")):
        return None
    names = [file.name for file in _images(file.relative_to(root) for file in root.iterdir())]
    return Source(root.name, len(names), lambda row: 0, partial(read_files, root, names))


def _images(files: Iterable[Path]) -> list[Path]:
    suffixes = (Image.registered_extensions().keys() | UNSUPPORTED_IMAGES) - NOT_PHOTOS
    return sorted(file for file in files if file.suffix.lower() in suffixes and not any(map(_hidden, file.parts)))


def _is_split(folder: Path) -> bool:
    return folder.name.casefold() in ("train", *HELD_OUT_SPLITS) and bool(_subfolders(folder))


def _subfolders(root: Path) -> list[Path]:
    return [entry for entry in root.iterdir() if entry.is_dir() and not _hidden(entry.name)]


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
