"""Reads named arrays: npy and npz files, a row at a time and without pickle, and dictionaries of arrays."""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data import columns
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.images import is_image_name
from robustbench_clo.data.memory import open_tensors
from robustbench_clo.data.splits import SYNONYMS, Unlabelled, choose_split, with_split, words_of
from robustbench_clo.data.values import as_classes, reader

CLASS_NAMES = ("classnames", "classes", "labelnames")
IMAGE_WORD = re.compile(r"(?<![a-z])(images?|imgs?|data|inputs?|x)(?![a-z])", re.IGNORECASE)
NO_PICKLE = "Save arrays of numbers or text: arrays of objects are pickled, and could run code."


def open_arrays(arrays: Mapping[str, Any], split: str | None) -> ImageSet:
    """Open a dictionary such as {"images": ..., "labels": ...}."""
    images, labels, names, split = _roles(list(arrays), split, "The dictionary")
    image_set = open_tensors(arrays[images], arrays[labels])
    classes = image_set.class_names or (list(map(str, arrays[names])) if names else None)
    return replace(image_set, name=with_split("tensors", split), class_names=classes)


def open_npz(file: Path, split: str | None) -> ImageSet:
    """Open an archive with arrays of images and labels, such as `x_test` and `y_test`."""
    with explained(f"{file} cannot be read as npz"), zipfile.ZipFile(file) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    images, labels, names, split = _roles(keys, split, file)
    classes = _load_names(file, names) if names else None
    return _open(with_split(file.name, split), file, images, _load(file, labels), classes)


def holds_only_arrays(folder: Path) -> bool:
    """Tell whether a folder has npy files, and neither images nor subfolders."""
    others = (each.is_dir() or is_image_name(each.name) for each in folder.glob("[!.]*"))
    return any(folder.glob("*.npy")) and not any(others)


def open_npy_folder(folder: Path, split: str | None) -> ImageSet:
    """Open a folder of files such as `x_test.npy` and `y_test.npy`."""
    return _open_in(folder, *_roles_in(folder, split))


def _roles_in(folder: Path, split: str | None) -> tuple[str, str, str | None]:
    return _roles([file.stem for file in sorted(folder.glob("[!.]*.npy"))], split, folder)[:3]


def _open_in(folder: Path, images: str, labels: str, names: str | None) -> ImageSet:
    classes = _load_names(folder / f"{names}.npy", None) if names else None
    return _open(f"{images}.npy", folder / f"{images}.npy", None, _load(folder / f"{labels}.npy", None), classes)


def open_npy(file: Path) -> ImageSet:
    """Open an array of images, with labels from the file of the matching name or else from `labels.npy`."""
    roles = None
    with suppress(CloBenchError):  # the folder's names may follow no rule, as in CIFAR-10-C
        roles = _roles_in(file.parent, _split_in(file.stem) or None)
    if roles and roles[0] == file.stem:
        return _open_in(file.parent, *roles)
    stems = [IMAGE_WORD.sub(word, file.stem) for word in ("true_labels", "labels", "label", "y", "Y")]
    stems += [f"{file.stem}_labels", f"labels_{file.stem}", "labels"]
    for other in (file.with_stem(stem) for stem in stems if stem != file.stem):
        if other.is_file():
            return _open(file.name, file, None, _load(other, None), None)
    raise CloBenchError(f"{file} has no labels. Save them beside it as labels.npy or {file.stem}_labels.npy.")


def _roles(keys: Sequence[str], split: str | None, where: object) -> tuple[str, str, str | None, str | None]:
    """Return the keys of the images, the labels and any class names, and the split that they belong to."""
    groups: dict[str, dict[str, str]] = {}
    for key in keys:
        own = _split_in(key)
        groups.setdefault(own, {})[key] = re.sub(own, "", key, count=1, flags=re.IGNORECASE)
    splits = [own for own, roles in groups.items() if own and _key(roles, columns.PIXELS, where)]
    if splits or split:
        split = choose_split(splits, split, where)
    roles = groups.get(split or "", {})
    images, label = _key(roles, columns.PIXELS, where), columns.label_column(list(roles.values()), where)
    if images is None or label is None:
        kind = Unlabelled if split else CloBenchError
        raise kind(f"{where} needs arrays named images and labels, or x_test and y_test. It has: {', '.join(keys)}.")
    return images, list(roles)[label], _key(groups.get("", {}), CLASS_NAMES, where), split


def _split_in(key: str) -> str:
    return next((word for word in words_of(key) if word in SYNONYMS), "")


def _key(roles: Mapping[str, str], wanted: Sequence[str], where: object) -> str | None:
    position = columns.find_column(roles.values(), wanted, where)
    return None if position is None else list(roles)[position]


@contextmanager
def _opened(file: Path, key: str | None) -> Iterator[IO[bytes]]:
    with explained(f"{file} cannot be read as {'npz' if key else 'npy'}"):
        if key is None:
            with file.open("rb") as stream:
                yield stream
        else:
            with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
                yield member


def _header(stream: IO[bytes], file: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = read(stream)
    if dtype.hasobject:
        raise CloBenchError(f"{file} holds Python objects. {NO_PICKLE}")
    return shape, by_columns, dtype


def _load(file: Path, key: str | None) -> Any:
    with _opened(file, key) as stream:
        _header(stream, file)
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _load_names(file: Path, key: str | None) -> list[str]:
    return list(map(str, _load(file, key).astype(str)))


def _open(name: str, file: Path, key: str | None, labels: Any, classes: list[str] | None) -> ImageSet:
    """Read rows by seeking. A memory map would not serve an archive, and its pages count as the process's memory."""
    with _opened(file, key) as stream:
        (shape, by_columns, dtype), start = _header(stream, file), stream.tell()
    if len(shape) not in (3, 4):
        raise CloBenchError(f"The images of {name} have shape {shape}. Give [n, height, width, 3], or n grey images.")
    if labels.shape[:1] != shape[:1]:
        raise CloBenchError(f"{name} has {shape[0]} images, but its labels have shape {labels.shape}.")
    length = math.prod(shape[1:]) * dtype.itemsize
    whole = _load(file, key) if by_columns else None  # in Fortran's order an image is spread over the whole file

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        with _opened(file, key) as stream:

            def image_at(row: int) -> Any:
                stream.seek(start + row * length)
                return np.frombuffer(stream.read(length), dtype).reshape(shape[1:])

            yield from reader(image_at if whole is None else whole.__getitem__, shape[0])(rows)

    names, indices = as_classes(labels)
    return ImageSet(name, shape[0], indices.__getitem__, read, names or classes, not names, cropped=True, held=indices)
