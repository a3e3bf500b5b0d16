"""Opens the images of a stored evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.by_content import StoredImage, rearranged
from robustbench_clo.data.catalog import CATALOG, open_image_set, open_split
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.setup import Setup
from robustbench_clo.records.store import Store


def images_of(store: Store, manifest: Manifest, dataset: Any, split: str | None = None) -> ImageSet:
    """Find the evaluation's images by their content, in `dataset` or else in the data set that it names."""
    setup = manifest.setup
    if dataset is None and not ((dataset := setup.dataset) and (dataset in CATALOG or Path(dataset).exists())):
        raise CloBenchError(f"These results were made on {manifest.dataset}. Name your copy of it with --dataset.")
    copy = open_image_set(dataset, split) if split else open_split(dataset, setup.split) or open_image_set(dataset)
    rows, names = store.first_budget(manifest, "index"), store.first_budget(manifest, "image")
    images = rearranged(copy, list(map(StoredImage, rows, names, manifest.image_keys, strict=True)))
    return replace(images, name=manifest.dataset, is_published=copy.is_published and copy.name == manifest.dataset)


def replay_setup(setup: Setup, images: ImageSet, labels: Sequence[int]) -> Setup:
    """The setup that opens these images. Their copy may name its classes otherwise, so the stored labels map them.

    A stored label that differs from the others of its class is not reproduced, and so fails the replay.
    """
    classes = (images.label(row) for row in images.chosen)
    names = (str(each) if images.class_names is None else images.class_names[each] for each in classes)
    # Restricting needs the classes that were not scored too.
    label_map = setup.label_map if setup.restrict_classes else dict(zip(names, labels, strict=True))
    return setup.model_copy(update={"dataset": None, "limit": len(images.chosen), "label_map": label_map})
