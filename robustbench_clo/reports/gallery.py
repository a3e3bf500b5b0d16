"""Attacked images for the HTML page, made by painting the stored edits onto the data set's images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.batch import Batch
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.images import as_png, picture_of
from robustbench_clo.data.labels import Vocabulary
from robustbench_clo.plotting.examples import tile
from robustbench_clo.records.images import images_of
from robustbench_clo.records.record import Record
from robustbench_clo.reports.figure_sets import Curve

MAX_EXAMPLES = 24


@dataclass(frozen=True)
class Example:
    clean: bytes
    attacked: bytes
    label: str
    predicted: str


def _predicted(curve: Curve, record: Record) -> str:
    """A manifest names only the classes that have images. If those are ImageNet's or CIFAR's, the others are too."""
    label, known = int(record.attacked_scores.argmax()), curve.focus.manifest.class_names
    usual = _usual_classes(len(record.attacked_scores))
    is_usual = known and all(usual.name_of(each) == name for each, name in known.items())
    return usual.name_of(label) if is_usual else curve.class_name(label)


@cache
def _usual_classes(outputs: int) -> Vocabulary:
    return Vocabulary(None, outputs)


def has_images(curve: Curve, dataset: Any) -> bool:
    """Whether the scored images can be read again. Those of a Python object must be given as `dataset`."""
    return dataset is not None or curve.focus.manifest.setup.dataset is not None


def examples(curve: Curve, count: int, dataset: Any) -> Iterator[Example]:
    """The first `count` successful edits. `dataset` replaces a data set that has moved or was a Python object."""
    result, manifest = curve.focus, curve.focus.manifest
    if not has_images(curve, dataset):
        return
    setup = manifest.setup
    if setup.by_content:
        image_set = images_of(result.store, manifest, dataset)
    else:
        place = setup.dataset if dataset is None else dataset
        image_set = open_image_set(place, setup.split, setup.limit, setup.selection)
    changed = f"{image_set.name} no longer holds the images that were scored. Name them with --dataset."
    for unit in manifest.units:
        records = [record for record in result.store.unit_records(unit) if record.budget == str(result.row.budget)]
        if not (broken := [at for at, record in enumerate(records) if record.broken][:count]):
            continue
        if unit.indices[-1] >= image_set.size:
            raise CloBenchError(changed)
        names, images = zip(*manifest.framing.read(image_set, unit.indices), strict=True)
        batch = Batch(unit.indices, names, torch.stack(images), torch.tensor([record.label for record in records]))
        if batch.digest() != unit.images_digest:
            raise CloBenchError(changed)
        for at in broken:
            record = records[at]
            rings = record.positions if result.row.threat == "pixels" else []
            pair = tile(picture_of(images[at]), []), tile(picture_of(record.paint(images[at])), rings)
            classes = curve.class_name(record.label), _predicted(curve, record)
            yield Example(as_png(pair[0]), as_png(pair[1]), *classes)
        if not (count := count - len(broken)):
            return
