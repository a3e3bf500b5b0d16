"""Data sets by name or path. Listing them imports nothing heavy."""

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
lazy from robustbench_clo.data import folders, memory, parquet, tables
lazy from robustbench_clo.data.image_set import HELD_OUT_SPLITS, ImageSet, MissingSplit, Unlabelled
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
    summary: str
    open: Callable[[str | None], Any]
    """From the split, or None for the held-out one, to a `Source`. Naming that here would import it."""
    open_start: Callable[[int], Any] | None = None
    """Opens at least so many rows from the start of a training split that is too large to fetch whole."""


def open_image_set(dataset: Any, split: str | None = None, needed: int | None = None) -> ImageSet:
    """Open a known name, a path, a pair (images, labels) or a Dataset. Rows beyond those `needed` may be missing."""
    if name := catalog_name(dataset):
        entry = CATALOG[name]
        image_set: ImageSet = (
            entry.open_start(needed) if entry.open_start and needed and split == "train" else entry.open(split)
        )
        return replace(image_set, name=f"{name}/{split}" if split else name, is_published=True)
    path = Path(dataset).expanduser().resolve() if isinstance(dataset, str | os.PathLike) else None
    if path and as_text(str(path)) != str(path):
        raise CloBenchError(f"The path {as_text(str(path))} is not UTF-8, and could not be stored. Rename it.")
    if path and path.is_dir():
        image_set = _open_folder(path, split)
        return replace(image_set, name=f"{path.name}/{split}" if split else path.name)
    if path and not path.exists():
        raise unknown_name("dataset", str(dataset), CATALOG, "It is no path either. See `clo-bench list datasets`.")
    if path and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return tables.open_csv(path, split)
    if split:
        raise MissingSplit("--split applies to named data sets, folders and CSV files only.")
    if path is None:
        pair = isinstance(dataset, tuple) and len(dataset) == 2
        return memory.open_tensors(*dataset) if pair else memory.open_dataset(dataset)
    if path.suffix.lower() == ".parquet":
        return parquet.open_parquet(path.name, [path])
    raise CloBenchError(f"{path} is no data set. Give a folder, a .parquet file or a .csv file.")


def _open_folder(folder: Path, split: str | None) -> ImageSet:
    """Without a split, the first held-out one that has labels. Competitions keep those of `test` to themselves."""
    try:
        shards = parquet.find_parquet(folder, split)
        return parquet.open_parquet(folder.name, shards) if shards else folders.open_folders(folder, split)
    except Unlabelled:
        for name in () if split else HELD_OUT_SPLITS:
            with suppress(MissingSplit):
                return _open_folder(folder, name)
        raise


def open_for_training(dataset: Any, needed: int | None) -> ImageSet:
    """Its training split, or else all of it. A plain folder of images counts as one class."""
    if isinstance(dataset, str | os.PathLike) and (flat := folders.open_unlabelled(Path(dataset).expanduser())):
        return flat
    return open_split(dataset, "train", needed) or open_image_set(dataset)


def open_split(dataset: Any, split: str | None, needed: int | None = None) -> ImageSet | None:
    """None if the data set has no such split."""
    with suppress(MissingSplit):
        return open_image_set(dataset, split, needed)
    return None


def catalog_name(dataset: Any) -> str | None:
    """The known name that `dataset` spells. A folder of that name where the user stands comes first."""
    if not isinstance(dataset, str) or Path(dataset).exists():
        return None
    name = dataset.lower().replace("_", "-").replace("cifar-", "cifar")
    return name if name in CATALOG else None


def refuse_inside(out: Path, dataset: Any, option: str = "--out") -> None:
    if (
        isinstance(dataset, str | os.PathLike)
        and out.expanduser().resolve().is_relative_to(Path(dataset).expanduser().resolve())
        and not catalog_name(dataset)
    ):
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
        # torchvision takes any folder for the whole set, also one that another worker is filling or a kill has left.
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
    """ImageNet's test split has no labels, whatever folder they are kept in."""
    found = filter(None, (open_split(folder, name) for name in (() if split else ("val", "validation", "valid"))))
    return next(found, None) or open_image_set(folder, split)


def _imagenet_start(rows: int) -> ImageSet:
    """The hub's training split is shuffled, and takes 150 GB."""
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
    return ImageSet(
        SAMPLE, len(files), labels.__getitem__, read, imagenet_info().label_names(), photo_size=PHOTO_SIZE, is_demo=True
    )


def _shapes(split: str | None) -> ImageSet:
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
    if not isinstance(dataset, str | os.PathLike):
        return None
    path = Path(dataset).expanduser()
    return catalog_name(dataset) or str(path.resolve() if path.exists() else dataset)
