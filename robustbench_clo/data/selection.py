"""The rows that `--limit` chooses: the first ones, unless the order of the rows would make them a biased sample."""

import numpy as np
from numpy.typing import NDArray

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.image_set import ImageSet

VERSION = 3
"""The version of the rules by which rows are read and chosen. `verify` needs the earlier ones for older results.

Version 1 sampled only exactly sorted data, and equally from each class. For version 2, see `ImageSet.earlier_rules`.
"""
SAMPLED = 256
"""The order is judged from samples of this many labels, since a Dataset loads an image to give each label."""
SHUFFLES = 2000


def select(image_set: ImageSet, limit: int | None, seed: int, version: int = VERSION) -> list[int]:
    """Choose `limit` rows: the first ones, or a seeded stratified sample if the order of rows follows the classes."""
    if image_set.size == 0:
        raise CloBenchError(f"The data set {image_set.name} holds no images.")
    if image_set.chosen and limit == len(image_set.chosen):
        return list(image_set.chosen)
    if limit is None or limit >= image_set.size:
        return list(range(image_set.size))
    if not (_is_sorted(image_set) or (version > 1 and _follows_classes(image_set, limit))):
        return list(range(limit))
    classes: dict[int, list[int]] = {}
    for row in range(image_set.size):
        classes.setdefault(image_set.label(row), []).append(row)
    random, priorities = np.random.default_rng(seed), np.empty(image_set.size)
    for rows in classes.values():  # one row of each class, and then in proportion to their sizes
        priorities[rows] = random.permutation(len(rows)) / (len(rows) if version > 1 else 1)
    return sorted(np.lexsort((random.random(image_set.size), priorities))[:limit].tolist())


def _is_sorted(image_set: ImageSet) -> bool:
    """Tell whether the rows are grouped by class. On shuffled data this returns after a few labels."""
    starts: dict[int, int] = {}
    previous = None
    for row in range(image_set.size):
        label = image_set.label(row)
        if label != previous and starts.setdefault(label, row) != row:
            return False
        previous = label
    return len(starts) > 1 and (2 * len(starts) <= image_set.size or list(starts) == sorted(starts))


def _follows_classes(image_set: ImageSet, limit: int) -> bool:
    """Tell whether the labels come in runs, rise or fall along the rows, or differ after the first `limit` rows."""
    random, start = np.random.default_rng(0), min(image_set.size, max(limit, SAMPLED))
    later = limit + np.sort(random.choice(image_set.size - limit, min(SAMPLED, image_set.size - limit), replace=False))
    names, labels = np.unique([image_set.label(int(row)) for row in (*range(start), *later)], return_inverse=True)
    if len(names) < 2:
        return False
    first, rest = labels[:start], labels[start:]
    sample = np.concatenate([first[:limit], rest])
    shuffled = random.permuted(np.tile(first[:SAMPLED], (SHUFFLES, 1)), axis=1)
    changes, by_chance = np.count_nonzero(np.diff(first[:SAMPLED])), np.count_nonzero(np.diff(shuffled), axis=1)
    in_runs = changes < by_chance.min() and changes <= by_chance.mean() / 2
    trend = len(sample) >= 10 and sample.std() > 0 and abs(np.corrcoef(np.arange(len(sample)), sample)[0, 1]) > 0.7
    return bool(in_runs or trend or _is_unrepresentative(first[:limit], sample, random))


def _is_unrepresentative(part: NDArray[np.intp], whole: NDArray[np.intp], random: np.random.Generator) -> bool:
    """Tell whether the part's class counts are further from the whole's, by chi-square, than any random part's."""
    totals = np.bincount(whole)
    present = totals > 0
    shuffled = random.multivariate_hypergeometric(totals[present], len(part), SHUFFLES)
    counts = np.vstack([np.bincount(part, minlength=len(totals))[present], shuffled])
    distances = (counts**2 / totals[present]).sum(1)
    return bool(distances[0] > distances[1:].max() + 1e-9)
