"""Hardness measures from where an item's features lie in the ranges in which its class overlaps the others."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

NAMES = ("F1", "F2", "F3", "F4")
ROWS_AT_ONCE = 256


def scores(features: NDArray[Any], labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
    members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    ranges = [torch.from_numpy(features[rows]).aminmax(dim=0) for rows in members]
    classes, found = len(members), np.zeros((len(NAMES), len(labels)))
    for own, class_rows in enumerate(members):
        for rows in np.array_split(class_rows, -(-len(class_rows) // ROWS_AT_ONCE)):
            values = torch.from_numpy(features[rows])
            inside, closeness = torch.zeros(len(rows)), torch.zeros_like(values)
            for other in set(range(classes)) - {own}:
                low, high = ranges[own].min.maximum(ranges[other].min), ranges[own].max.minimum(ranges[other].max)
                inside += ((low <= values) & (values <= high)).float().mean(1)
                closeness += (1 / (1 + (0.5 - (high - values) / (high - low)).abs())).nan_to_num(0)
            closeness /= classes * (classes - 1) / 2
            inside /= classes - 1
            found[:, rows] = torch.stack([inside, closeness.amin(1), closeness.mean(1), closeness.amax(1)])
    return dict(zip(NAMES, found, strict=True))
