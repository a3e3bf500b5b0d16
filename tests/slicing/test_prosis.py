import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from torch import nn
from toys import DEVICES, Function, broken, noise, picture

import robustbench_clo as clo
from robustbench_clo.measures.names import IMAGE_MEASURES
from robustbench_clo.plugins.chains import load_defense

ORDERS = [*IMAGE_MEASURES, "raster", "random"]


def patches_of(image, side):
    return [
        image[:, y : y + side, x : x + side]
        for y in range(0, image.shape[1], side)
        for x in range(0, image.shape[2], side)
    ]


def levels(patch):
    return np.asarray(picture(patch).convert("L")).ravel().astype(int) * patch.shape[1] // 256


def test_the_order_is_that_of_scikit_learn():
    images = noise(3, 32) // torch.randint(1, 4, (3, 1, 32, 1), generator=torch.Generator().manual_seed(0)).byte()
    for image, ranks, volume in zip(images, clo.Prosis(8).rank(images), clo.Prosis(8)(images), strict=True):
        patches = patches_of(image, 8)
        reference = min(map(levels, patches), key=lambda values: entropy(np.bincount(values)))
        shared = np.array([mutual_info_score(levels(patch), reference) for patch in patches])
        assert ranks.tolist() == np.argsort(-shared.round(9), stable=True).tolist()
        assert torch.equal(volume, torch.stack([patches[rank] for rank in ranks]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"reference": 1}, [1, 3, 2, 0]),
        ({"reference": 1, "order": "chain"}, [1, 3, 0, 2]),
        ({"reference": 1, "reverse": True}, [0, 2, 3, 1]),
        ({"reference": torch.zeros(3, 2, 2)}, [2, 1, 3, 0]),
        ({"measure": "raster", "reverse": True}, [3, 2, 1, 0]),
    ],
)
def test_references_directions_and_chains(options, expected):
    image = torch.tensor([[125, 100], [80, 110]]).byte().repeat_interleave(2, 0).repeat_interleave(2, 1)
    prosis = clo.Prosis(2, **{"measure": "l1", **options}, output="2d")
    assert prosis.rank(image.expand(1, 3, 4, 4)).tolist() == [expected]
    assert prosis(image.expand(1, 3, 4, 4))[0, 0, ::2, ::2].flatten().tolist() == [
        [125, 100, 80, 110][at] for at in expected
    ]


def test_the_random_control_is_one_fixed_permutation():
    first, again, other = (clo.Prosis(4, "random", seed=seed).rank(noise(2, 16, seed)) for seed in (0, 0, 1))
    assert first[0].tolist() == first[1].tolist() == again[0].tolist() != other[0].tolist()


@given(
    st.sampled_from(ORDERS),
    st.sampled_from(["2d", "3d"]),
    st.sampled_from(["star", "chain"]),
    st.integers(2, 6),
    st.tuples(st.integers(6, 13), st.integers(6, 13)),
)
def test_nothing_is_lost_and_each_image_is_ranked_alone(measure, output, order, side, size):
    images = (noise(3, 13) / 255)[..., : size[0], : size[1]].requires_grad_()
    prosis = clo.Prosis(side, measure, output=output, order=order)
    ranks, result = prosis.rank(images), prosis(images)
    count = math.ceil(size[0] / side) * math.ceil(size[1] / side)
    assert result.shape == (images.shape if output == "2d" else (3, count, 3, side, side))
    assert torch.equal(prosis.invert(result, ranks, size), images)
    assert torch.equal(prosis.rank(images[1:2]), ranks[1:2])
    assert torch.autograd.grad(result.sum(), images)[0].min() == 1


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_follow_the_gather(device):
    images, prosis = (noise(2, 16) / 255).to(device).requires_grad_(), clo.Prosis(4, "kl")
    weights = torch.rand(2, 16, 3, 4, 4, device=device)
    gradients = torch.autograd.grad((prosis(images) * weights).sum(), images)[0]
    assert torch.equal(gradients, prosis.invert(weights, prosis.rank(images), (16, 16)))


def first_patch_is_dark(laid_out):
    """Blind to a few pixels, so that only another order changes its answer."""
    dark = (laid_out[:, :, :8, :8].flatten(1).median(1).values < 0.3).float()
    return torch.stack([dark, 1 - dark], 1) * 5 - 1


@pytest.mark.parametrize(("budget", "attack"), [("4", "npixel"), ("2x2", "patch")])
def test_the_search_finds_edits_that_only_change_the_reference(budget, attack, monkeypatch):
    """The dark patch is the plainest, and takes four odd pixels to become busier than the one with three."""
    images = noise(12, 64) // 2 + 120
    images[..., 16:24, 8:16], images[..., 40:48, 32:40] = 10, 200
    images[..., 41, 33:36] = torch.tensor([0, 50, 100]).byte()

    def found():
        options = {"defense": "prosis2d:8,measure=entropy", "budget": budget, "queries": 600}
        report = clo.evaluate(Function(first_patch_is_dark), (images, [0] * 12), attack, **options)
        assert report.rows[0].n_correct == 12
        return len(broken(report, budget))

    assert found() == 12
    if attack == "npixel":
        monkeypatch.setattr("robustbench_clo.attacks.shared.order_changes.SHARE", 0)
        assert found() < 6


def test_prosis2d_trains_beside_the_originals_and_is_scored_on_the_layout():
    images, seen = noise(2, 8) / 255, []
    network = nn.Sequential(Function(lambda batch: seen.append(batch) or batch), nn.Flatten(), nn.Linear(192, 3))
    model = load_defense("prosis2d:4,originals=true").instance.wrap(network, (8, 8))
    assert (model.train().parts(images).shape, model.eval().parts(images).shape) == ((2, 2, 3), (2, 1, 3))
    laid_out = clo.Prosis(4, output="2d")(images)
    assert torch.equal(seen[0], torch.cat([laid_out, images]))
    assert torch.equal(seen[1], laid_out)


@pytest.mark.parametrize(
    ("defense", "message"),
    [
        ("prosis2d:patch=13", "do not fit"),
        ("prosis2d:patch=7", "none could move"),
        ("prosis2d:measure=entrpy", "Did you mean entropy"),
        ("prosis3d:patch=6,reference=4", "0 to 3"),
        ("prosis3d:patch=6,depth=5", "1 to 4"),
        ("volumizer:grid=2,bands=2", "one of"),
        ("volumizer:bands=2,stride=3", "columns are lost"),
        ("volumizer:grid=0", "Option grid"),
    ],
)
def test_mistakes_are_named(defense, message, cnn, data):
    with pytest.raises(clo.CloBenchError, match=message):
        clo.evaluate(cnn, data, defense=defense)


def test_too_many_slices_are_refused():
    with pytest.raises(clo.CloBenchError, match="limit is 1,024"):
        clo.Prosis(1)(noise(1, 33))


def test_the_documented_examples_run():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/defenses.md").read_text(), re.S):
        exec(block, names)
    assert names["volumes"].shape == (4, 16, 3, 8, 8)
