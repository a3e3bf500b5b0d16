"""Instance hardness measures how hard each item of a labelled set is to classify. Higher is harder."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.measures.names import HARDNESS_MEASURES, measure_named
lazy from robustbench_clo.hardness import classifiers, neighbours, overlap, trees

MIN_PER_CLASS = 5
"""The fewest items that a class may have, since cross-validation needs one in each of five folds."""


def hardness(
    features: Any, labels: Any, measures: Iterable[str] = tuple(HARDNESS_MEASURES), seed: int = 0
) -> dict[str, NDArray[np.float64]]:
    """Compute the instance hardness of each item from its features.

    Ask for several measures in one call, since they share work.

    Args:
        features: An array or tensor [items, features].
        labels: The class of each item. There must be at least two classes, with at least five items each.
        measures: The names of the measures, as `clo-bench list measures` gives them. The default is all of them.
        seed: The seed of the decision trees, and of the sample that the SVM is fitted on.

    Returns:
        For each measure, an array with one value per item. Higher is harder.

    Example:
        >>> features, labels = np.random.rand(40, 8), np.arange(40) % 2
        >>> hardness(features, labels, ["kDN", "N2"])["kDN"].shape
        (40,)
    """
    names = [measures] if isinstance(measures, str) else measures
    wanted = [measure_named(name, HARDNESS_MEASURES) for name in names]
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
    """Refuse labels that have too few classes, or too few items in a class."""
    classes, sizes = np.unique(as_array(labels), return_counts=True)
    if len(sizes) < 2:
        raise CloBenchError("Hardness needs two classes or more.")
    if sizes.min() < MIN_PER_CLASS:
        raise CloBenchError(
            f"Hardness needs at least {MIN_PER_CLASS} items of each class, and class {classes[sizes.argmin()]} has "
            f"{sizes.min()}. In training, --validation 0 keeps all images for training."
        )
