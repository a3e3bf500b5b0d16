"""Opens data sets by name or path. The names can be listed without importing torch."""

import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy import huggingface_hub
lazy import torch.hub
lazy from filelock import FileLock
lazy from torchvision.datasets import Imagenette

from robustbench_clo.core.errors import CloBenchError, explained, unknown_name
from robustbench_clo.data.cifar import CIFAR100, SUPERCLASSES
from robustbench_clo.data.splits import HELD_OUT_SPLITS, MissingSplit, Unlabelled, with_split
lazy from robustbench_clo.data import arrays, folders, hugging_face, lists, objects, parquet, tables
lazy from robustbench_clo.data.image_set import ImageSet
lazy from robustbench_clo.data.images import as_text, read_files
lazy from robustbench_clo.data.labels import imagenet_info
lazy from robustbench_clo.data.shapes import open_shapes

SAMPLE = "imagenet-sample"
PHOTO_SIZE = 224
OFFLINE_FIX = "Check the network, or give --dataset a local folder."
IMAGENET = "ILSVRC/imagenet-1k"
GATED_FIX = "It is gated: accept its terms there and run `hf auth login`, or set IMAGENET_DIR to a local copy."


@dataclass(frozen=True)
class Entry:
    """A data set in the catalog: the line that `clo-bench list datasets` shows, and how to open it."""

    summary: str
    open: Callable[[str | None], Any]
    """Opens a split, or the held-out one for None, as an `ImageSet`. Naming that type here would import it."""
    open_start: Callable[[int], Any] | None = None
    """Opens at least the given number of rows from the start of a training split that is too large to fetch whole."""


def open_image_set(
    dataset: Any, split: str | None = None, needed: int | None = None, version: int | None = None
) -> ImageSet:
    """Open a known name, a path or a Python object. Rows after the first `needed` may be missing.

    `version` is the `selection.VERSION` of stored results, whose images are read by the rules of their time.
    """
    if isinstance(dataset, ImageSet):
        return dataset
    earlier_rules = version is not None and version < 3
    if name := catalog_name(dataset):
        entry = CATALOG[name]
        open_start = entry.open_start if split == "train" else None
        image_set: ImageSet = open_start(needed) if open_start and needed else entry.open(split)
        image_set = replace(image_set, name=with_split(name, split), is_published=True)
    elif isinstance(dataset, str | os.PathLike):
        image_set = _open_path(dataset, split, earlier_rules)
    else:
        image_set = objects.open_object(dataset, split, earlier_rules)
    return replace(image_set, earlier_rules=earlier_rules)


def _open_path(given: str | os.PathLike[str], split: str | None, earlier_rules: bool) -> ImageSet:
    path = Path(given).expanduser().resolve()
    if as_text(str(path)) != str(path):
        raise CloBenchError(f"The path {as_text(str(path))} is not UTF-8, and could not be stored. Rename it.")
    if path.is_dir():
        return replace(_open_folder(path, split, earlier_rules), name=with_split(path.name, split))
    if not path.exists():
        raise unknown_name(
            "dataset", str(given), CATALOG, "There is no such path either. See `clo-bench list datasets`."
        )
    match path.suffix.lower():
        case suffix if suffix in lists.SUFFIXES:
            return tables.open_list(path, split, earlier_rules)
        case ".parquet" if earlier_rules:
            return parquet.open_parquet(path.name, [path])
        case ".parquet":
            return parquet.open_own_parquet(path.name, [path], split)
        case ".npz":
            return arrays.open_npz(path, split)
        case ".npy" if split:
            raise MissingSplit(f"{path} has no splits. Leave out --split.")
        case ".npy":
            return arrays.open_npy(path)
    raise CloBenchError(f"{path} is not a data set. Give a folder, or a .csv, .txt, .parquet, .npz or .npy file.")


def _open_folder(folder: Path, split: str | None, earlier_rules: bool) -> ImageSet:
    """Open a split, by default the first held-out one with labels. Competitions publish `test` without them."""
    if hugging_face.is_saved(folder):
        return objects.open_object(hugging_face.load_saved(folder), split)
    try:
        if not earlier_rules and (shards := parquet.unsplit_shards(folder, split)):
            return parquet.open_own_parquet(folder.name, shards, split)
        if shards := parquet.find_parquet(folder, split):
            if earlier_rules:
                return parquet.open_parquet(folder.name, shards)
            return parquet.open_own_parquet(folder.name, shards, None, has_splits=False)
        if arrays.holds_only_arrays(folder):
            return arrays.open_npy_folder(folder, split)
        return folders.open_folders(folder, split, earlier_rules)
    except Unlabelled:
        for name in () if split else HELD_OUT_SPLITS:
            with suppress(MissingSplit):
                return _open_folder(folder, name, earlier_rules)
        raise


def open_for_training(dataset: Any, needed: int | None) -> ImageSet:
    """Open the training split, or else the whole data set. A plain folder of images counts as one class."""
    if isinstance(dataset, str | os.PathLike) and (
        flat := folders.open_unlabelled(Path(dataset).expanduser().resolve())
    ):
        return flat
    return open_split(dataset, "train", needed) or open_image_set(dataset)


def open_split(dataset: Any, split: str | None, needed: int | None = None) -> ImageSet | None:
    """Open one split, or return None if the data set has no such split."""
    with suppress(MissingSplit):
        return open_image_set(dataset, split, needed)
    return None


def catalog_name(dataset: Any) -> str | None:
    """Return the catalog's name for `dataset`, or None. An existing path of the same name takes precedence."""
    if not isinstance(dataset, str) or Path(dataset).exists():
        return None
    name = dataset.lower().replace("_", "-").replace("cifar-", "cifar")
    return name if name in CATALOG else None


def refuse_inside(out: Path, dataset: Any, option: str = "--out") -> None:
    """Raise an error if the output folder lies inside the data set's folder."""
    if not isinstance(dataset, str | os.PathLike) or catalog_name(dataset):
        return
    if out.expanduser().resolve().is_relative_to(Path(dataset).expanduser().resolve()):
        raise CloBenchError(
            f"{out} lies inside the data set, where its pictures would count as images. Choose another {option}."
        )


def _fetch(repo: str, pattern: str, fix: str) -> Path:
    with explained(f"The data set {repo} could not be fetched from Hugging Face", fix):
        return Path(huggingface_hub.snapshot_download(repo, repo_type="dataset", allow_patterns=pattern))


def _hub(repo: str, held_out: str, column: str, split: str | None, fix: str = OFFLINE_FIX) -> ImageSet:
    split = split or held_out
    shards = parquet.find_parquet(_fetch(repo, f"*/{split}-*.parquet", fix), split)
    if not shards:
        raise MissingSplit(f"The data set {repo} has no split {split!r}. Its default is {held_out}.")
    return parquet.open_parquet(repo, shards, [column])


_cifar100 = partial(_hub, "uoft-cs/cifar100", "test", "fine_label")


def _superclass(members: tuple[str, ...], split: str | None) -> ImageSet:
    whole = _cifar100(split)
    relabel = {CIFAR100.index(name): index for index, name in enumerate(members)}
    kept = whole.subset([row for row in range(whole.size) if whole.label(row) in relabel])
    return replace(kept, label=lambda row: relabel[kept.label(row)], class_names=members)


def _imagenette(split: str | None) -> ImageSet:
    root = Path(torch.hub.get_dir()) / "datasets"
    with explained("Imagenette could not be fetched", OFFLINE_FIX):
        root.mkdir(parents=True, exist_ok=True)
        # torchvision treats any existing folder as complete, even one that is half downloaded.
        with FileLock(root / "imagenette2.lock") if os.access(root, os.W_OK) else nullcontext():
            if (mark := root / "imagenette2.unfinished").exists() or not (root / "imagenette2").exists():
                mark.touch()
                shutil.rmtree(root / "imagenette2", ignore_errors=True)
                Imagenette(root, "val", download=True)
                mark.unlink()
    return replace(folders.open_folders(root / "imagenette2", split), numbered=True, photo_size=PHOTO_SIZE)


def _imagenet(split: str | None) -> ImageSet:
    if folder := os.environ.get("IMAGENET_DIR"):
        image_set = _local_imagenet(Path(folder), split)
    else:
        image_set = _hub(IMAGENET, "validation", "label", split, GATED_FIX)
    return replace(image_set, photo_size=PHOTO_SIZE)


def _local_imagenet(folder: Path, split: str | None) -> ImageSet:
    """Open a split, by default the validation one, since ImageNet's test split has no true labels."""
    found = filter(None, (open_split(folder, name) for name in (() if split else ("val", "validation", "valid"))))
    return next(found, None) or open_image_set(folder, split)


def _imagenet_start(rows: int) -> ImageSet:
    """Fetch only the first shards of the training split, which on the hub is shuffled and takes 150 GB in all."""
    if os.environ.get("IMAGENET_DIR"):
        return _imagenet("train")
    shards: list[Path] = []
    while rows > 0:
        pattern = f"*/train-{len(shards):05}-of-*.parquet"
        if (shard := next(_fetch(IMAGENET, pattern, GATED_FIX).glob(pattern), None)) is None:
            return _imagenet("train")
        shards.append(shard)
        rows -= parquet.open_parquet(IMAGENET, [shard], ["label"]).size
    return replace(parquet.open_parquet(IMAGENET, shards, ["label"]), photo_size=PHOTO_SIZE)


def _sample(split: str | None) -> ImageSet:
    if split:
        raise MissingSplit(f"{SAMPLE} has no splits. Leave out --split, or name another --dataset.")
    foolbox = find_spec("foolbox")
    assert foolbox
    root = Path(str(foolbox.origin)).with_name("data")
    files = sorted(root.glob("imagenet_*.jpg"))
    labels = [int(file.stem.rpartition("_")[2]) for file in files]
    read = partial(read_files, root, [file.name for file in files])
    classes = imagenet_info().label_names()
    return ImageSet(SAMPLE, len(files), labels.__getitem__, read, classes, photo_size=PHOTO_SIZE, is_demo=True)


def _shapes(split: str | None) -> ImageSet:
    """Defer the import of `open_shapes`, which naming it in the catalog would trigger."""
    return open_shapes(split)


CATALOG = {
    SAMPLE: Entry("The 20 ImageNet photos that foolbox installs. The default.", _sample),
    "shapes": Entry("Ellipses, rectangles and triangles of 32×32, generated on the spot", _shapes),
    "imagenet": Entry("ImageNet-1k validation, from $IMAGENET_DIR or the gated hub copy", _imagenet, _imagenet_start),
    "imagenette": Entry("Ten ImageNet classes, 3,925 validation photos", _imagenette),
    "cats-vs-dogs": Entry("Two classes, in one split", partial(_hub, "microsoft/cats_vs_dogs", "train", "labels")),
    "cifar10": Entry("10,000 test images of 32×32", partial(_hub, "uoft-cs/cifar10", "test", "label")),
    "cifar100": Entry("10,000 test images of 32×32", _cifar100),
    "cifar100-coarse": Entry("The same, by superclass", partial(_hub, "uoft-cs/cifar100", "test", "coarse_label")),
    **{
        f"cifar100-{name}": Entry(", ".join(members), partial(_superclass, members))
        for name, members in SUPERCLASSES.items()
    },
}


def locate_dataset(dataset: Any) -> str | None:
    """Name the data set so that it can be opened from any folder. Return None if it is a Python object."""
    if not isinstance(dataset, str | os.PathLike):
        return None
    path = Path(dataset).expanduser()
    return catalog_name(dataset) or str(path.resolve() if path.exists() else dataset)
