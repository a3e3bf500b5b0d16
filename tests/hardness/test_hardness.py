import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.tree import DecisionTreeClassifier
from toys import noise

import robustbench_clo as clo
from robustbench_clo.hardness import hardness, images, neighbours, trees
from robustbench_clo.models.architectures import build_network
from robustbench_clo.models.wrappers import Normalized

PYHARD = json.loads((Path(__file__).parent / "pyhard_values.json").read_text())
"""What PyHard 2.2.4 gives for `blobs()`, through benchmarks/pyhard_peer.py."""


def blobs(seed=0, apart=1.0):
    random, labels = np.random.RandomState(seed), np.repeat([0, 1, 2], [35, 25, 20])
    return (random.randn(80, 5) + apart * random.randn(3, 5)[labels]).astype(np.float32), labels


@pytest.mark.parametrize("name", PYHARD)
def test_measures_equal_pyhards(name):
    assert len(PYHARD) == 19
    assert hardness(*blobs(), [name.lower()])[name] == pytest.approx(PYHARD[name], abs=1e-4)


@given(st.integers(0, 999), st.sampled_from([0.5, 30.0]), st.integers(11, 20))
def test_small_blocks_and_short_lists_give_the_exact_spanning_tree(seed, apart, listed):
    features, labels = blobs(seed, apart)
    scaled = features / np.ptp(features, axis=0)
    tree = minimum_spanning_tree(cdist(scaled, scaled, "cityblock")).toarray() > 0
    linked = tree | tree.T
    whole = hardness(features, labels, neighbours.NAMES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "BLOCK_CELLS", 500)
        patch.setattr(neighbours, "LISTED", listed)
        blocked = hardness(features, labels, neighbours.NAMES)
    assert blocked["N1"] == pytest.approx((linked & (labels[:, None] != labels)).sum(1) / linked.sum(1))
    assert all(np.array_equal(whole[name], blocked[name]) for name in whole)


def test_pruning_once_equals_growing_a_tree_for_each_cost():
    features, labels = blobs(1, 0.5)
    tree = DecisionTreeClassifier(random_state=0).fit(features, labels).tree_
    ends = trees._cut_at(tree)[tree.apply(features)]
    for column in range(0, 100, 7):
        pruned = DecisionTreeClassifier(random_state=0, ccp_alpha=trees.PRUNINGS[column]).fit(features, labels)
        assert tree.value[ends[:, column], 0] == pytest.approx(pruned.predict_proba(features))


def test_duplicates_and_constant_features_give_finite_values():
    features, labels = blobs()
    features[:, 0], features[:60] = 1, features[0]
    assert all(np.isfinite(values).all() for values in hardness(features, [f"c{label}" for label in labels]).values())


@pytest.mark.parametrize("name", ["transfer", "kDN", "CLD", "N2"])
def test_a_mislabelled_item_is_the_hardest(name):
    features, labels = blobs(apart=5)
    labels[3] = 1
    assert hardness(features, labels, name)[name].argmax() == 3


def test_two_classes_are_enough():
    features, labels = blobs(apart=3)
    assert hardness(features[:60], labels[:60], "CL")["CL"].mean() < 0.2


def test_too_few_items_of_a_class():
    with pytest.raises(clo.CloBenchError, match="at least 5"):
        hardness(np.eye(8), [0] * 6 + [1] * 2)


def test_features_are_the_penultimate_activations_and_are_computed_once(monkeypatch):
    network, loads = build_network("resnet10t", 7, (32, 32), False).eval(), []
    pictures, labels = noise(12, 32), torch.arange(12) % 2
    expected = network.forward_head(network.forward_features(pictures / 255), pre_logits=True)
    model = Normalized(network, "", {"mean": [0], "std": [1], "input_size": (3, 32, 32)}, None)
    monkeypatch.setattr(images, "load_backbone", lambda name: loads.append(name) or model)
    assert torch.allclose(images.image_features(pictures, device="cpu"), expected, atol=1e-5)
    assert images.image_hardness("N2", pictures, labels) == pytest.approx(
        hardness(expected.detach(), labels, "N2")["N2"], abs=1e-4
    )
    assert loads == ["inception_v3.tv_in1k"]
    images.image_hardness("N2", 255 - pictures, labels, device="cpu")
    assert len(loads) == 2
