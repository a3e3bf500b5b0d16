"""A data set's training images in memory, with a validation share set apart from them, and its test split."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.data.catalog import open_source
from robustbench_clo.data.framing import Framing
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.source import HELD_OUT_SPLITS, MissingSplit, Source
from robustbench_clo.errors import CloBenchError

MAX_BYTES = 8 * 2**30
MAX_CLASSES = 100_000
MAX_VALIDATION = 1000


@dataclass(frozen=True)
class Labelled:
    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)


def open_splits(dataset: Any) -> tuple[Source, Source | None]:
    """The training split and the held-out one. Data without a training split is taken whole, and has no other."""
    training = _split(dataset, "train")
    held_out = next(filter(None, (_split(dataset, name) for name in HELD_OUT_SPLITS)), None)
    if training is None and held_out:
        raise CloBenchError(f"The data set has {held_out.name} but no train split. Test images are not trained on.")
    return training or open_source(dataset), held_out


def _split(dataset: Any, name: str) -> Source | None:
    with suppress(MissingSplit):
        return open_source(dataset, name)
    return None


def class_names_of(source: Source) -> list[str]:
    labels = {source.label(row) for row in range(source.size)}
    if len(labels) < 2 or max(labels) >= MAX_CLASSES:
        raise CloBenchError(
            f"Training needs 2 to {MAX_CLASSES:,} classes, numbered from 0. Check the labels of {source.name}."
        )
    return list(source.class_names or map(str, range(max(labels) + 1)))


def set_apart(source: Source, rows: Sequence[int], share: float, most: int) -> tuple[list[int], list[int]]:
    """Training and validation rows. The choice is the same for every seed, and each class keeps a training image."""
    labels = torch.tensor([source.label(row) for row in rows])
    shuffled = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    grouped = shuffled[labels[shuffled].argsort(stable=True)]
    places = torch.cat([torch.arange(size) / size for size in labels.bincount().tolist() if size])
    count = min(most, round(share * len(rows)), int((places > 0).sum()))
    apart = set(grouped[places.argsort(descending=True, stable=True)[:count]].tolist())
    return [row for at, row in enumerate(rows) if at not in apart], [rows[at] for at in sorted(apart)]


def read(source: Source, rows: Sequence[int], framing: Framing, report: Callable[[float], None]) -> Labelled:
    if 3 * framing.pixels * len(rows) > MAX_BYTES:
        raise CloBenchError(
            f"{len(rows):,} images of {framing.size[0]}×{framing.size[1]} are held in memory, and the limit is "
            f"{MAX_BYTES // 2**30} GB. Lower --size or --limit."
        )
    images = torch.empty(len(rows), *framing.size, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    for at, (_, image) in enumerate(framing.read(source, rows) if rows else ()):
        images[at] = image
        if at % 256 == 0:
            report(at / len(rows))
    return Labelled(images, torch.tensor([source.label(row) for row in rows], dtype=torch.long))


def read_test(source: Source, names: Sequence[str], framing: Framing, report: Callable[[float], None]) -> Labelled:
    """With the training split's numbering, which differs if a class has no folder here."""
    used = {source.label(row) for row in range(source.size)}
    by_name = {name: index for index, name in enumerate(names)} if source.class_names and not source.numbered else None
    if by_name and source.class_names and (new := set(source.class_names) - set(names)):
        raise CloBenchError(f"The test split has the class {min(new)!r}, and the training split does not.")
    mapping = map_labels(source, used, Vocabulary(names, len(names)), by_name)
    test = read(source, range(source.size), framing, report)
    return Labelled(test.images, torch.tensor([mapping[label] for label in test.labels.tolist()]))
