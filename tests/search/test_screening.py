"""The cheap estimates that searches get on photos, and giving up on hopeless images."""

import pytest
import timm
import torch
from torch import nn
from toys import Function, arena_for, noise

import robustbench_clo as clo
from robustbench_clo.attacks.npixel import NPixel
from robustbench_clo.attacks.shared.promise import Promise
from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.threats import Patch
from robustbench_clo.models import tuning
from robustbench_clo.search import windows

SIZE = 96


@pytest.fixture
def network():
    """Its receptive field is so small that windows are exact."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 4)).eval().requires_grad_(False)
    model[-1].weight *= 1000
    model[-1].bias -= model(noise(16, SIZE) / 255).mean(0)
    return model


def arena_of(model, images, budget, queries):
    return arena_for(model, images, model(images / 255).argmax(1), budget, queries)


def random_edits(*shape):
    return Edits(torch.randint(SIZE**2, shape), torch.rand(*shape, 3).round())


def test_a_screening_estimates_each_change_and_pays_a_share_of_a_pass(network):
    arena, rows = arena_of(network, noise(3, SIZE), 1, 100), torch.arange(3)
    base, changes = random_edits(3, 5), random_edits(3, 30, 2)
    changes.positions[..., 1] = (changes.positions[..., 0] - SIZE).clamp(min=UNUSED)
    logits, estimates = arena.screen(rows, base, changes, 2)
    cost = windows.window_cost(arena._engine, arena.images.shape[2:], 2)
    assert (arena.passes == 1 + -(-30 * cost // 1)).all()
    assert (arena.passes == arena.window_passes(2, 30)).all()
    assert 1 < arena.passes.max() < 5
    torch.testing.assert_close(logits, arena.logits(rows, base), atol=2e-4, rtol=0)
    for number in range(30):
        whole = arena.logits(rows, base.followed_by(Edits(changes.positions[:, number], changes.colors[:, number])))
        torch.testing.assert_close(estimates[:, number], whole, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("attack", "budget", "queries"),
    [("npixel", 8, 24), ("npixel:gradients=false", 8, 24), ("patch", "6x6", 10), ("patch:gradients=false", "6x6", 24)],
)
def test_windows_make_a_search_stronger_at_equal_passes(attack, budget, queries, network, monkeypatch):
    images = noise(6, SIZE)
    network[-1].bias[0] += 20  # no image breaks, so the margins can be compared

    def gain():
        report = clo.evaluate(network, (images, [0] * 6), attack, budget=budget, queries=queries)
        assert all(record.passes <= queries and len(record.positions) <= 36 for record in report.records())
        margins = [[each[0] - each[1:].max() for each in (r.clean_scores, r.attacked_scores)] for r in report.records()]
        return sum(clean - attacked for clean, attacked in margins)

    attack += ",give_up=false" if ":" in attack else ":give_up=false"
    with_windows = gain()
    monkeypatch.setattr(windows, "MAX_COST", 0)
    assert with_windows > gain()


@pytest.mark.parametrize("sealed", [False, True])
def test_a_screening_fits_whatever_passes_are_left(sealed, network):
    network[-1].bias[0] += 20
    model = Function(lambda images: network(images)) if sealed else network
    for queries in range(7, 15):
        NPixel(give_up=False).run(arena := arena_of(model, noise(1, SIZE), 4, queries))
        assert arena.passes.tolist() == [queries]


def test_a_refined_patch_stays_in_the_budget_and_is_charged(network):
    threat = Patch(4, (SIZE, SIZE), "4x4")
    arena, rows, corners = (
        arena_of(network, noise(2, SIZE), "4x4", 50),
        torch.arange(2),
        torch.tensor([[0, 5], [92, 40]]),
    )
    contents, seen = torch.full((2, 3, 4, 4), 128 / 255), []
    edits = threat.edits(corners, contents)
    expected = arena.gradients(rows, edits, arena.margins_of)[1].flatten(2).take_along_dim(edits.positions[:, None], 2)
    rows = arena.open()
    arena.refine(
        rows, edits[rows], corners[rows], arena.margins_of, 3, lambda _, slopes: seen.append(slopes) or contents[rows]
    )
    assert len(seen) == 3
    torch.testing.assert_close(seen[2].flatten(2), expected[rows], atol=1e-5, rtol=1e-3)
    assert (arena.passes[rows] == 4).all()


@pytest.mark.parametrize("pooling", ["token", "avg"])
def test_one_probe_rates_every_token_of_a_transformer_as_if_it_alone_changed(pooling):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=64, depth=3, num_classes=4, global_pool=pooling).eval()
    for block in model.blocks:
        block.attn.qkv.weight.data *= 5
        block.attn.proj.weight.data *= 5
    arena, row = arena_of(model.requires_grad_(False), noise(1, 64), 1, 100), torch.zeros(1, dtype=torch.long)
    places = torch.cartesian_prod(*[torch.arange(5, 64, 16)] * 2)
    lattice = Edits((places[:, 0] * 64 + places[:, 1])[None], torch.ones(1, 16, 3))
    assert arena.probes_tokens
    estimates = arena.probe(row, Edits.empty(1), [lattice], lambda rows, logits: logits[:, 0]).flatten()
    alone = Edits(lattice.positions.T, lattice.colors.transpose(0, 1)).paint(arena.images, row.repeat(16))
    effects = model(alone)[:, 0] - arena.clean_logits[0, 0]
    assert (estimates - effects).norm() < 0.05 * effects.norm()


def test_hopeless_images_are_given_up_but_not_by_standard(network):
    network[-1].bias[0] += 500
    data = noise(2, SIZE), [0, 0]

    def passes(attack, **options):
        return {each.passes for each in clo.evaluate(network, data, attack, budget=2, queries=160, **options).records()}

    assert 20 <= min(passes("npixel")) <= max(passes("npixel")) < 50
    assert passes("npixel:give_up=false") == passes("standard") == passes("npixel", target=1) == {160}


def test_an_image_that_gains_fast_enough_goes_on(network):
    network[-1].bias[0] += 20
    arena, rows = arena_of(network, noise(2, SIZE), 1, 100), torch.arange(2)
    promise, clean = Promise(arena), arena.best_margin
    arena.counter.charge(rows.repeat(50), 1)
    arena._best.margins = clean * torch.tensor([0.3, 0.5])  # half the passes need 0.5 ** 0.7 = 62% of the margin
    promise.give_up()
    assert arena.remaining().tolist() == [50, 0]


@pytest.mark.parametrize("budget", [4, "6x6"])
@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit"])
def test_estimates_work_in_reduced_precision_within_a_region_and_toward_a_target(name, budget, monkeypatch):
    monkeypatch.setattr(tuning, "_native_precision", lambda device: "bfloat16")
    monkeypatch.setattr(tuning, "MAX_ERROR", 1e9)
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=4, **{"img_size": SIZE} if "vit" in name else {}).eval()
    model.get_classifier().bias.data[0] += 5
    region = (torch.arange(SIZE) < 70).expand(SIZE, SIZE)
    report = clo.evaluate(model, (noise(2, SIZE), [0, 0]), budget=budget, queries=15, region=region, target=2)
    assert report.manifests[0].plan.precision == "bfloat16"
    for record in report.records():
        assert record.positions
        assert all(position % SIZE < 70 for position in record.positions)


def test_malformed_requests_for_windows_cost_nothing(network):
    arena, rows = arena_of(network, noise(2, SIZE), "4x4", 50), torch.arange(2)
    assert arena.screen(rows[:0], Edits.empty(0), random_edits(0, 3, 1), 1)[1].shape == (0, 3, 4)
    for changes in (random_edits(2, 0, 1), random_edits(3, 2, 1), random_edits(2, 200, 1), random_edits(2, 2, 9)):
        with pytest.raises(clo.CloBenchError, match="screen"):
            arena.screen(rows, Edits.empty(2), changes, 2)
    with pytest.raises(clo.CloBenchError, match="inside the image"):
        arena.refine(rows, Edits.empty(2), torch.full((2, 2), SIZE - 3), arena.margins_of, 1, torch.add)
    assert not arena.passes.any()
