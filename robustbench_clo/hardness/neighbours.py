"""Hardness by Gower distance. Distances come in blocks of rows, so memory grows with the items, not their square."""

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
"""Neighbours kept for each item, from which most of the spanning tree follows."""
BLOCK_CELLS = 2**24
TILE = 128
"""Items compared at a time: they stay in the processor's cache."""


def scores(features: NDArray[Any], labels: NDArray[Any], spanning_tree: bool) -> dict[str, NDArray[Any]]:
    points, own = torch.tensor(features), torch.tensor(labels)
    low, high = points.aminmax(dim=0)
    points.sub_(low).div_((high - low).clamp(min=1e-8) * points.shape[1])
    count, sizes = len(own), own.bincount()[own].double()
    listed = min(LISTED, count - 1)
    near, near_distances = torch.empty(count, listed, dtype=torch.long), torch.empty(count, listed)
    enemy, local, held = (torch.zeros(count, dtype=torch.long) for _ in range(3))
    to_enemy, to_friend, to_last_friend = torch.empty(3, count)
    for rows, distances in _blocks(points, torch.arange(count)):
        friends = own[rows, None] == own
        to_last_friend[rows] = (distances * friends).amax(1)
        distances[torch.arange(len(rows)), rows] = torch.inf
        near_distances[rows], near[rows] = distances.topk(listed, largest=False)
        to_enemy[rows], enemy[rows] = distances.masked_fill(friends, torch.inf).min(1)
        to_friend[rows] = distances.masked_fill(~friends, torch.inf).amin(1)
        nearer = distances < to_enemy[rows, None]
        local[rows] = nearer.sum(1) + 1
        held += nearer.sum(0)
    found = {
        "kDN": (own[near[:, :K]] != own[:, None]).double().mean(1),
        "N2": (to_friend / (to_friend + to_enemy)).nan_to_num(0.5),
        "LSC": 1 - local / sizes,
        "LSR": 1 - (to_enemy / to_last_friend).nan_to_num(0).clamp(max=1),
        "Harmfulness": enemy.bincount(minlength=count) / (count - sizes),
        "Usefulness": 1 - held / sizes,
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
    """The ends [2, items − 1] of its edges, by Borůvka's method: each part joins its nearest other, round by round."""
    count = len(points)
    near, distances, part = near.clone(), distances.clone(), torch.arange(count)
    edges = coo_array((count, count))

    def nearest_outside() -> tuple[Tensor, Tensor, Tensor]:
        length, column = distances.masked_fill(part[near] == part[:, None], torch.inf).min(1)
        shortest = torch.full((count,), torch.inf).scatter_reduce(0, part, length, "amin")[part]
        return length, near.gather(1, column[:, None])[:, 0], shortest

    while part.any():
        length, _, shortest = nearest_outside()
        # An item whose list has run out is measured again, unless the list shows that it cannot do better.
        stale = (length.isinf() & (distances[:, -1] < shortest) | shortest.isinf()).nonzero()[:, 0]
        for rows, block in _blocks(points, stale) if len(stale) else ():
            outside = block.masked_fill(part[rows, None] == part, torch.inf)
            distances[rows], near[rows] = outside.topk(near.shape[1], largest=False)
        length, other, shortest = nearest_outside()
        rows = (length == shortest).nonzero()[:, 0]
        # Plus one, since scipy takes a length of zero for no edge.
        joined = coo_array(((length[rows].double() + 1).numpy(), (rows.numpy(), other[rows].numpy())), (count, count))
        edges = minimum_spanning_tree(edges.maximum(joined))
        part = torch.from_numpy(connected_components(edges, directed=False)[1]).long()
    return torch.from_numpy(np.stack(edges.nonzero())).long()
