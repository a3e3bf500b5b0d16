"""Instance hardness: how hard each item of a labelled set is, from its features. Higher is harder."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.measures.names import HARDNESS_MEASURES, measure_named
lazy from robustbench_clo.hardness import classifiers, neighbours, overlap, trees

MIN_PER_CLASS = 5
"""One item for each fold of the cross-validations."""


def hardness(
    features: Any, labels: Any, measures: Iterable[str] = tuple(HARDNESS_MEASURES), seed: int = 0
) -> dict[str, NDArray[np.float64]]:
    """One value per item for each measure, from features [items, d]. Measures that share work do it once."""
    wanted = [
        measure_named(name, HARDNESS_MEASURES) for name in ([measures] if isinstance(measures, str) else measures)
    ]
    features = as_array(features).astype(np.float32, copy=False)
    check_labels(labels)
    _, labels, sizes = np.unique(as_array(labels), return_inverse=True, return_counts=True)
    if features.ndim != 2 or labels.shape != features.shape[:1] or not np.isfinite(features).all():
        raise CloBenchError("Hardness needs finite features [items, d], and one label per item.")
    classes, share = len(sizes), sizes[labels] / len(labels)
    found = {"MV": 1 - sizes[labels] / sizes.max(), "CB": (1 - share + 1 / classes) * classes / (classes + 1)}
    if set(wanted) & set(neighbours.NAMES):
        found |= neighbours.scores(features, labels, spanning_tree="N1" in wanted)
    if set(wanted) & set(trees.NAMES):
        found |= trees.scores(features, labels, seed, pruned=bool({"DCP", "TD_P"} & set(wanted)))
    if set(wanted) & set(overlap.NAMES):
        found |= overlap.scores(features, labels)
    if set(wanted) & {"CL", "CLD"}:
        found |= classifiers.likelihoods(features, labels)
    if "transfer" in wanted:
        found["transfer"] = classifiers.transfer_score(features, labels, seed)
    return {name: np.asarray(found[name], dtype=np.float64) for name in wanted}


def as_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)


def check_labels(labels: Any) -> None:
    classes, sizes = np.unique(as_array(labels), return_counts=True)
    if len(sizes) < 2:
        raise CloBenchError("Hardness needs two classes or more.")
    if sizes.min() < MIN_PER_CLASS:
        raise CloBenchError(
            f"Hardness needs at least {MIN_PER_CLASS} items of each class, and class {classes[sizes.argmin()]} has "
            f"{sizes.min()}. In training, --validation 0 sets none apart."
        )
