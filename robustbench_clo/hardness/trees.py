"""Hardness measures from an item's leaf in a decision tree, both unpruned and pruned."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedKFold
from sklearn.tree import DecisionTreeClassifier

NAMES = ("DS", "DCP", "TD_P", "TD_U")
PRUNINGS = np.linspace(0.001, 0.1, 100)
"""The costs per leaf for cost-complexity pruning, among which five-fold cross-validation chooses."""


def scores(features: NDArray[Any], labels: NDArray[Any], seed: int, pruned: bool) -> dict[str, NDArray[Any]]:
    """Compute the measures in NAMES, of which DCP and TD_P need `pruned`.

    Each tree is grown once and then pruned at every cost, whereas a grid search would grow it a hundred times.
    """
    folds = list(StratifiedKFold(5).split(features, labels)) if pruned else []

    def grow(rows: Any) -> Any:
        return DecisionTreeClassifier(random_state=seed % 2**32).fit(features[rows], labels[rows]).tree_

    with ThreadPoolExecutor(min(3, torch.get_num_threads())) as threads:  # each holds a copy of its fold
        tree, *fold_trees = threads.map(grow, [slice(None), *(rows for rows, _ in folds)])
    leaves, depths = tree.apply(features), tree.compute_node_depths() - 1
    others = np.bincount(leaves)[leaves] - 1
    found = {"DS": 1 - others / max(1, others.max()), "TD_U": depths[leaves] / max(1, depths.max())}
    if pruned:
        accuracy = sum(
            (each.value[:, 0].argmax(1)[_cut_at(each)[each.apply(features[rows])]] == labels[rows, None]).mean(0)
            for each, (_, rows) in zip(fold_trees, folds, strict=True)
        )
        leaves = _cut_at(tree)[leaves, np.argmax(np.round(accuracy, 12))]
        found["DCP"] = 1 - tree.value[leaves, 0, labels]
        found["TD_P"] = depths[leaves] / max(1, depths[leaves].max())
    return found


def _cut_at(tree: Any) -> NDArray[Any]:
    """Return [nodes, prunings]: for each node and cost, the node itself or the ancestor that pruning made a leaf.

    It relies on scikit-learn numbering children after their parents.
    """
    as_leaf = (tree.impurity * tree.weighted_n_node_samples / tree.weighted_n_node_samples[0])[:, None] + PRUNINGS
    children = np.stack([tree.children_left, tree.children_right], 1)
    inner = np.flatnonzero(children[:, 0] >= 0)
    cost = as_leaf.copy()
    for node in inner[::-1]:
        cost[node] = np.minimum(as_leaf[node], cost[children[node]].sum(0))
    ends = np.repeat(np.arange(tree.node_count)[:, None], len(PRUNINGS), 1)
    for node in inner:
        cut = (ends[node] != node) | (cost[node] == as_leaf[node])
        ends[children[node]] = np.where(cut, ends[node], children[node, :, None])
    return ends
