"""Orders a data set so that its classes are evenly mixed."""

import torch
from torch import Tensor


def interleave(order: Tensor, labels: Tensor) -> Tensor:
    """Keep the order within each class, and mix the classes so that every prefix has their own proportions.

    The first item of each class comes before any second one.
    """
    grouped = order[labels[order].argsort(stable=True)]
    sizes = labels.unique(return_counts=True)[1].tolist()
    return grouped[torch.cat([torch.arange(size, dtype=torch.float64) / size for size in sizes]).argsort(stable=True)]
