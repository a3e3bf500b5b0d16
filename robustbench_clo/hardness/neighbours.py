"""Hardness measures from an item's neighbours by Gower distance.

Distances are computed in blocks of rows, so memory grows only linearly with the number of items. As in the literature,
an item's enemies are the items of other classes, and its friends are those of its own.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

NAMES = ("kDN", "N1", "N2", "LSC", "LSR", "Harmfulness", "Usefulness")
K = 10
LISTED = 48
"""The number of nearest neighbours kept for each item. Most edges of the spanning tree are among them."""
BLOCK_CELLS = 2**24
TILE = 128
"""The number of items compared at a time, which is small enough to stay in the processor's cache."""


def scores(features: NDArray[Any], labels: NDArray[Any], spanning_tree: bool) -> dict[str, NDArray[Any]]:
    """Compute the measures in NAMES. N1 needs the costly spanning tree, and is left out without it."""
    points, own = torch.tensor(features), torch.tensor(labels)
    low, high = points.aminmax(dim=0)
    points.sub_(low).div_((high - low).clamp(min=1e-8) * points.shape[1])
    count, sizes = len(own), own.bincount()[own].double()
    listed = min(LISTED, count - 1)
    near, near_distances = torch.empty(count, listed, dtype=torch.long), torch.empty(count, listed)
    enemy, local_set_size, in_local_sets = (torch.zeros(count, dtype=torch.long) for _ in range(3))
    to_enemy, to_friend, to_last_friend = torch.empty(3, count)
    for rows, distances in _blocks(points, torch.arange(count)):
        friends = own[rows, None] == own
        to_last_friend[rows] = (distances * friends).amax(1)
        distances[torch.arange(len(rows)), rows] = torch.inf
        near_distances[rows], near[rows] = distances.topk(listed, largest=False)
        to_enemy[rows], enemy[rows] = distances.masked_fill(friends, torch.inf).min(1)
        to_friend[rows] = distances.masked_fill(~friends, torch.inf).amin(1)
        # An item's local set holds the items that are nearer to it than its nearest enemy.
        nearer = distances < to_enemy[rows, None]
        local_set_size[rows] = nearer.sum(1) + 1
        in_local_sets += nearer.sum(0)
    found = {
        "kDN": (own[near[:, :K]] != own[:, None]).double().mean(1),
        "N2": (to_friend / (to_friend + to_enemy)).nan_to_num(0.5),
        "LSC": 1 - local_set_size / sizes,
        "LSR": 1 - (to_enemy / to_last_friend).nan_to_num(0).clamp(max=1),
        "Harmfulness": enemy.bincount(minlength=count) / (count - sizes),
        "Usefulness": 1 - in_local_sets / sizes,
    }
    if spanning_tree:
        ends = _spanning_tree(points, near, near_distances)
        crossing = (own[ends[0]] != own[ends[1]]).double().repeat(2)
        found["N1"] = ends.flatten().bincount(crossing) / ends.flatten().bincount()
    return {name: values.numpy() for name, values in found.items()}


def _blocks(points: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for part in rows.split(max(1, BLOCK_CELLS // len(points))):
        chosen = points[part]
        yield part, torch.cat([torch.cdist(chosen, tile, p=1) for tile in points.split(TILE)], 1)


def _spanning_tree(points: Tensor, near: Tensor, distances: Tensor) -> Tensor:
    """Return the ends [2, items − 1] of the minimum spanning tree's edges.

    This is Borůvka's method: in each round, every connected part is joined to the nearest other part.
    """
    count = len(points)
    near, distances, part = near.clone(), distances.clone(), torch.arange(count)
    edges = coo_array((count, count))

    def nearest_outside() -> tuple[Tensor, Tensor, Tensor]:
        length, column = distances.masked_fill(part[near] == part[:, None], torch.inf).min(1)
        shortest = torch.full((count,), torch.inf).scatter_reduce(0, part, length, "amin")[part]
        return length, near.gather(1, column[:, None])[:, 0], shortest

    while part.any():
        length, _, shortest = nearest_outside()
        # Find new neighbours for an item whose listed ones all lie in its own part, if it may have the shortest edge.
        stale = (length.isinf() & (distances[:, -1] < shortest) | shortest.isinf()).nonzero()[:, 0]
        for rows, block in _blocks(points, stale) if len(stale) else ():
            outside = block.masked_fill(part[rows, None] == part, torch.inf)
            distances[rows], near[rows] = outside.topk(near.shape[1], largest=False)
        length, other, shortest = nearest_outside()
        rows = (length == shortest).nonzero()[:, 0]
        # Add one to each length, since scipy treats a length of zero as no edge.
        joined = coo_array(((length[rows].double() + 1).numpy(), (rows.numpy(), other[rows].numpy())), (count, count))
        edges = minimum_spanning_tree(edges.maximum(joined))
        part = torch.from_numpy(connected_components(edges, directed=False)[1]).long()
    return torch.from_numpy(np.stack(edges.nonzero())).long()
