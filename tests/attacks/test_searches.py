"""Our searches on made-up defenses, whose best edits are known."""

import pytest
import torch
import torch.nn.functional as F
from toys import Function, arena_for, linear, noise

import robustbench_clo as clo
from robustbench_clo.attacks.npixel import NPixel
from robustbench_clo.attacks.patch_rs import PatchRS
from robustbench_clo.attacks.shared.bandit import Bandit
from robustbench_clo.attacks.sparse_rs import SparseRS
from robustbench_clo.attacks.standard import Standard
from robustbench_clo.core.edits import UNUSED

COUNT = 16
GREY = torch.full((COUNT, 3, 12, 12), 128, dtype=torch.uint8)
ZEROS = torch.zeros(COUNT, dtype=torch.long)


def thresholded(evidence, needed):
    """Class 1 wins once an image's evidence exceeds what is needed."""
    return Function(lambda images: F.pad(evidence(images)[:, None] - needed, (1, 0)))


def share_broken(attack, model, budget, queries, images=GREY, labels=ZEROS):
    arena = arena_for(model, images, labels, budget, queries)
    arena.labels_only = bool(((arena.clean_logits == 0) | (arena.clean_logits == 1)).all())
    attack.run(arena)
    assert arena.threat.fits(arena.best.positions).all()
    return float((arena.best_logits.argmax(1) != labels).float().mean())


def best_gains(model, images, labels):
    """For a linear model of two classes: its margins, and each pixel's largest effect on them."""
    weights = (model[1].weight[1] - model[1].weight[0]).view(images.shape[1:]) * (1 - 2 * labels).view(-1, 1, 1, 1)
    logits = model(images / 255)
    return (logits[:, 0] - logits[:, 1]).abs(), (weights.clamp(min=0) - weights * images / 255).sum(1)


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("shape", [(1, 2), (2, 2), (3, 1), (3, 3)])
def test_a_group_is_found_where_no_part_of_it_gains(shape, gradients):
    """An erosion passes only a whole bright block."""
    model = thresholded(lambda images: (-F.max_pool2d(-images, shape, 1)).mean(1).amax((1, 2)), 0.9)
    budget = shape[0] * shape[1]
    assert share_broken(NPixel(gradients), model, budget, 500) == 1
    assert budget == 2 or share_broken(SparseRS(), model, budget, 500) < 0.2


@pytest.mark.parametrize("budget", [4, "2x2"])
@pytest.mark.parametrize("limit", [0.15, 0.35])
def test_mild_colours_are_found_where_corners_are_removed(limit, budget):
    def evidence(images):
        changes = images - 128 / 255
        return (changes * (changes.abs() < limit).all(1, keepdim=True)).sum((1, 2, 3))

    assert share_broken(Standard(), thresholded(evidence, 0.75 * 12 * limit), budget, 500) >= 0.9


def test_a_pixel_budget_is_also_searched_as_a_patch():
    arena, seen = arena_for(thresholded(lambda images: images.mean((1, 2, 3)), 1), GREY, ZEROS, 10, 2000), set()
    arena.counter._report = lambda share: seen.add((arena.counter.stage_name, arena.threat.kind, arena.threat.count))
    Standard().run(arena)
    assert {("npixel", "pixels", 10), ("patch", "patch", 9)} <= seen
    assert arena.threat.count == 10
    assert ((arena.best.positions != UNUSED).sum(1) == 10).all()


@pytest.mark.parametrize("budget", [50, 150])
def test_many_pixels_on_a_linear_model(budget):
    images, inner = noise(8, 32), linear(32).requires_grad_(False)
    inner[1].bias.data[0] += 100
    margins, gains = best_gains(inner, images, ZEROS[:8])

    def share_of_optimum(attack, queries):
        arena = arena_for(inner, images, ZEROS[:8], budget, queries)
        attack.run(arena)
        return ((margins - arena.best_margin) / gains.flatten(1).topk(budget).values.sum(1)).mean()

    assert share_of_optimum(NPixel(), 200) > 0.999
    assert share_of_optimum(NPixel(gradients=False), 2000) > 1.1 * share_of_optimum(SparseRS(), 2000)


def test_the_largest_budget_is_1024():
    data = noise(2, 64), ZEROS[:2]
    assert clo.evaluate(linear(64), data, "standard", budget=1024, queries=40).rows[0].n_robust == 0
    with pytest.raises(clo.CloBenchError, match="1,024"):
        clo.evaluate(linear(64), data, "standard", budget=1025)


@pytest.mark.parametrize(("budget", "peer"), [(4, SparseRS()), ("2x2", PatchRS())])
def test_labels_alone_lead_to_edits_that_sparse_rs_misses(budget, peer):
    inner, images = linear(8), noise(400, 8)
    labels = inner(images / 255).argmax(1)
    margins, gains = best_gains(inner, images, labels)
    best = gains.flatten(1).topk(4).values.sum(1) if budget == 4 else 4 * F.avg_pool2d(gains, 2, 1).amax((1, 2))
    rows = ((margins > 0.6 * best) & (margins < 0.8 * best)).nonzero()[:32, 0]
    assert len(rows) == 32
    model = Function(lambda logits: F.one_hot(logits.argmax(1), 2).float(), inner)
    data = images[rows], labels[rows]

    assert share_broken(Standard(), model, budget, 2000, *data) > 0.3 + share_broken(peer, model, budget, 2000, *data)


@pytest.mark.parametrize("budget", [4, "2x2"])
def test_labels_alone_without_any_guide_still_try_edits(budget):
    """Only a few changed pixels alter the label, so no whole other image does."""

    def label(images):
        changed = (images != 128 / 255).any(1).sum((1, 2))
        return F.one_hot(((changed <= 4) & (images[:, :, :6].amax((1, 2, 3)) > 0.9)).long(), 2).float()

    assert share_broken(Standard(), Function(label), budget, 200) == 1


@pytest.mark.parametrize("budget", [20, 140, 144])
def test_sparse_rs_keeps_its_pixels_distinct_when_they_fill_the_image(budget):
    arena = arena_for(thresholded(lambda images: images.mean((1, 2, 3)), 2), GREY, ZEROS, budget, 30)
    SparseRS().run(arena)
    assert [len(set(row) - {UNUSED}) for row in arena.best.positions.tolist()] == [budget] * COUNT


def test_a_sealed_model_is_searched_by_its_input_gradients(cnn):
    cnn[-1].bias.data[0] += 50
    cnn.requires_grad_(False)

    def gain(model):
        arena = arena_for(model, noise(48), torch.zeros(48, dtype=torch.long), 4, 100)
        before = arena.best_margin
        NPixel().run(arena)
        return (before - arena.best_margin).mean()

    assert gain(Function(lambda images: cnn(images))) > 0.9 * gain(cnn)


@pytest.mark.parametrize("best", [0, 3])
def test_the_bandit_gives_most_trials_to_the_best_arm_and_some_to_all(best):
    generator = torch.Generator().manual_seed(0)
    bandit = Bandit(torch.tensor([8.0, 1, 1, 1]), generator)
    for _ in range(20):
        arms = bandit.draw(16)
        bandit.reward(arms, torch.rand(16, generator=generator) * torch.where(arms == best, 3, 1))
    assert bandit.shares[best] > 2 / 3
    assert bandit.shares.min() > 0
    assert float(bandit.shares.sum()) == pytest.approx(1)
