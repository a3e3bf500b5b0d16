import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torch import nn
from toys import DEVICES, Function, defended, noise, small_cnn

import robustbench_clo as clo
from robustbench_clo.core.threats import Patch, Pixels
from robustbench_clo.slicing.coverings import intervals


def filtered(spec, images):
    return defended(spec, nn.Identity(), tuple(images.shape[2:]))(images)


@pytest.mark.parametrize("side", [3, 5])
def test_the_median_is_scipys(side):
    images = noise(2, 9)[..., :7] / 255
    expected = ndimage.median_filter(images.numpy(), (1, 1, side, side), mode="mirror")
    assert np.array_equal(filtered(f"median:{side}", images), expected)


def test_repair_removes_stray_pixels_and_pairs_and_spares_lines():
    clean = torch.full((1, 3, 12, 12), 0.25)
    clean[..., 6:11, 1:11], clean[..., 7:10, 2:10] = 1, 0.25
    attacked = clean.clone()
    attacked[0, 2, :2, 7] = attacked[0, 0, 0, 0] = attacked[0, 1, 3, 3] = attacked[0, 1, 3, 4] = 1
    assert torch.equal(filtered("pixel-repair", attacked), clean)


def test_lgs_equals_a_loop_over_windows():
    image = torch.linspace(0.2, 0.6, 38).expand(1, 3, 33, 38).clone()
    image[..., 26:, 28:] = noise(1, 10)[..., :7, :] / 255
    edges = np.hypot(*np.gradient(np.tensordot([0.2989, 0.587, 0.114], image[0].numpy(), 1)))
    edges, kept = (edges - edges.min()) / np.ptp(edges), np.zeros((33, 38))
    for y, x in itertools.product(range(0, 28, 10), range(0, 33, 10)):
        if edges[y : y + 15, x : x + 15].mean() > 0.1:
            kept[y : y + 15, x : x + 15] = 1
    assert 0 < kept.mean() < 0.5
    found = filtered("lgs:window=15,overlap=5,threshold=0.1", image)
    assert np.allclose(found, image.numpy() * (1 - np.clip(2.3 * edges * kept, 0, 1)), atol=1e-5)


@pytest.mark.parametrize("spec", ["median", "pixel-repair", "lgs"])
def test_a_filter_leaves_a_flat_image_alone_and_gives_finite_gradients(spec):
    flat = torch.full((1, 3, 8, 8), 0.5, requires_grad=True)
    assert torch.equal(filtered(spec, flat), flat)
    assert torch.autograd.grad(filtered(spec, flat).sum(), flat)[0].sum() == pytest.approx(192)


@given(st.integers(4, 230), st.integers(1, 115), st.integers(2, 12))
def test_the_masks_cover_every_position(length, side, count):
    side = min(side, length)
    masks = intervals(length, side, count)
    assert len(masks) <= count
    assert set(masks.sum(1).tolist()) == {side + math.ceil((length - side + 1) / count) - 1}
    assert masks.unfold(1, side, 1).all(2).any(0).all()


def test_patchcleanser_equals_the_plain_algorithm():
    network, images = small_cnn(), noise(80) / 255
    model = defended("patchcleanser:2x2,masks=3", network)
    masks = model.masks
    pairs = torch.stack([network(images.masked_fill(one | two, 0.5)).argmax(1) for one in masks for two in masks], 1)
    decisions, overruled = [], 0
    for table in pairs.view(-1, len(masks), len(masks)):
        majority = int(table.diagonal().bincount().argmax())
        firm = [int(row[0]) for row in table if (row == row[0]).all() and row[0] != majority]
        decisions.append(firm[0] if firm else majority)
        overruled += bool(firm)
    assert model(images).argmax(1).tolist() == decisions
    labels = torch.tensor(decisions)
    agreed = (pairs == labels[:, None]).all(1)
    assert min(agreed.sum(), overruled) > 0
    for threat, covered in (
        (Patch(2, (12, 12), ""), True),
        (Pixels(1), True),
        (Patch(3, (12, 12), ""), False),
        (Pixels(2), False),
    ):
        assert torch.equal(model.certify(images, labels, threat), agreed & covered)


def test_patchcleanser_gives_no_certificate_where_masked_copies_meet():
    leaky = Function(lambda images: images.amax((2, 3)) + images.amax((0, 2, 3)) * images.mean((2, 3)))
    report = clo.evaluate(leaky, (noise(4, 17), [0] * 4), defense="patchcleanser:2x2,masks=8", budget="2x2", queries=1)
    assert (report.rows[0].certified_acc, "influence each other" in report.notes[-1]) == (None, True)


@pytest.mark.parametrize("spec", ["patchcleanser", "volumizer:2,resize=4", "prosis2d", "lgs", "lgs:window=3", "median"])
def test_a_network_that_needs_a_contiguous_batch_runs_on_the_smallest_images(spec):
    network = Function(lambda images: images.view(len(images), -1)[:, ::20])
    assert clo.evaluate(network, (noise(3, 4), [0, 1, 2]), defense=spec, budget=1, queries=12).rows[0].n == 3


def test_no_patch_breaks_what_patchcleanser_certifies():
    """The bare model obeys its brightest pixel, so that any patch breaks it."""
    network, labels = Function(lambda images: images.amax((2, 3))), torch.arange(12) % 3
    images = noise(12) // 4
    images[torch.arange(12), labels, ::5, ::5] = 200
    options = {"attack": "standard", "budget": "2x2", "queries": 60}
    assert clo.evaluate(network, (images, labels), **options).rows[0].attack_acc == 0
    row = clo.evaluate(network, (images, labels), defense="patchcleanser:2x2,masks=3", **options).rows[0]
    assert (row.certified_acc, row.attack_acc, row.flags) == (1, 1, ())
    wider = Function(lambda logits: F.pad(logits, (0, 1), value=9.0), network)
    options |= {"defense": "patchcleanser:2x2,masks=3", "restrict_classes": True, "queries": 1}
    assert clo.evaluate(wider, (images, labels), **options).rows[0].certified_acc == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spec", ["median", "pixel-repair", "lgs", "patchcleanser:2x2,masks=2"])
def test_attacks_get_through_each_defense(spec, device, cnn):
    images = noise(12)
    labels = defended(spec, cnn)(images / 255).argmax(1)
    row = clo.evaluate(cnn, (images, labels), defense=spec, budget="6x6", queries=60, device=device).rows[0]
    assert (row.clean_acc, row.flags, row.attack_acc < 0.3) == (1, (), True)
