import pytest
import torch
from toys import Function, arena_for, linear, noise

import robustbench_clo as clo
from robustbench_clo.attacks.npixel import NPixel
from robustbench_clo.attacks.sparse_rs import SparseRS
from robustbench_clo.edits import CORNERS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def broken(report, budget):
    return {record.index for record in report.records() if record.broken and record.budget == str(budget)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attack", clo.available("attacks"))
def test_every_attack_keeps_its_budgets_and_its_edits_replay(attack, device, cnn, data):
    report = clo.evaluate(cnn, data, attack, budget="1,4,16", queries=60, device=device)
    assert broken(report, 16)
    for record in report.records():
        image = data[0][record.index].clone()
        image.view(3, -1)[:, record.positions] = torch.tensor(record.colors, dtype=torch.uint8).view(-1, 3).T
        assert (image != data[0][record.index]).any(0).sum() <= int(record.budget)
        assert record.passes <= 60
        assert cnn(image[None] / 255)[0].tolist() == pytest.approx(record.attacked_scores, abs=1e-4)


@pytest.mark.parametrize("attack", clo.available("attacks"))
def test_the_seed_decides_the_records(attack, cnn, data):
    def edits(seed):
        report = clo.evaluate(cnn, data, attack, budget=2, queries=30, seed=seed, tuned=False)
        return [(record.positions, record.colors) for record in report.records()]

    assert edits(1) == edits(1) != edits(2)


@pytest.mark.parametrize("attack", ["npixel", "npixel-de:population=10", "sparse-rs"])
def test_a_search_inherits_successes_for_free(attack, cnn, data):
    report = clo.evaluate(cnn, data, attack, budget="1,2", queries=40)
    assert set() < broken(report, 1) <= broken(report, 2)
    early = {record.index for record in report.records() if record.budget == "1" and 0 < (record.found_at or 0) < 40}
    assert not any(record.passes for record in report.records() if record.budget == "2" and record.index in early)


def test_random_pixels_add_128_and_inherit_nothing(cnn, data):
    def edits(budget):
        report = clo.evaluate(cnn, data, "npixel-random", budget=budget)
        return [record for record in report.records() if record.budget == "16" and record.clean_correct]

    records = edits("1-16")
    assert [record.positions for record in records] == [record.positions for record in edits(16)]
    for record in records:
        clean = data[0][record.index].view(3, -1)[:, record.positions].T.flatten().int()
        assert (len(record.positions), record.passes) == (16, 1)
        assert record.colors == ((clean + 128) % 256).tolist()


@pytest.mark.parametrize(("budget", "shortfall"), [(1, 1e-4), (3, 0.08), (8, 0.08)])
def test_npixel_nears_a_linear_models_optimum(budget, shortfall):
    model, images = linear(8), noise(6, 8)
    weights = (model[1].weight[0] - model[1].weight[1]).detach().view(3, 64)
    model[1].bias.data = torch.tensor([50.0, 0])  # out of reach, so the search goes on to the optimum
    clean = images.flatten(2) / 255
    gains = (weights * (clean - (weights < 0).float())).sum(1).topk(budget).values.sum(1)
    arena = arena_for(model, images, torch.zeros(6, dtype=torch.long), budget, queries=1500)
    start = arena.best_margin.clone()
    NPixel().run(arena)
    assert (start - arena.best_margin).tolist() == pytest.approx(gains.tolist(), rel=shortfall)


@pytest.mark.parametrize("queries", [8 * 36, 8 * 36 + 100])
def test_one_pixel_search_is_exhaustive_given_the_passes(queries):
    """Needles: each image has one winning corner edit, and no slope leads to it."""
    images = torch.full((20, 3, 6, 6), 100, dtype=torch.uint8)
    images[:, 1] += torch.arange(20, dtype=torch.uint8)[:, None, None]

    def needle(x):
        which = (x[:, 1].flatten(1).median(1).values * 255).round().long() - 100
        hit = (x.flatten(2)[torch.arange(len(x)), :, which * 7 % 36] == CORNERS[which % 8]).all(1)
        return torch.stack([~hit, hit], 1).float()

    arena = arena_for(Function(needle), images, torch.zeros(20, dtype=torch.long), queries=queries)
    NPixel().run(arena)
    assert arena.best_logits.argmax(1).all()


@pytest.mark.parametrize("hide", [torch.Tensor.detach, lambda z: 2 * z.detach() - z], ids=["none", "reversed"])
def test_npixel_matches_sparse_rs_where_gradients_mislead(hide, cnn):
    images = noise(48)
    labels = torch.zeros(48, dtype=torch.long)
    model = Function(lambda logits: hide(logits) + torch.tensor([50.0, 0, 0, 0]), cnn)

    def reached(attack):
        arena = arena_for(model, images, labels, 4, queries=400)
        attack.run(arena)
        return arena.best_margin.mean()

    assert reached(NPixel()) < reached(SparseRS())


def test_sparse_rs_follows_the_published_schedule():
    steps = [1, 50, 51, 201, 501, 1001, 2001, 4001, 6001, 8001]
    assert [SparseRS(0.6).swaps(step, 10_000, 1001) for step in steps] == [300, 300, 150, 120, 100, 75, 60, 50, 40, 30]
    assert SparseRS(0.6).swaps(6, 1000, 1001) == 150
    assert SparseRS().swaps(9000, 10_000, 2) == 1


def test_a_target_is_aimed_at_and_beta_stays_untargeted(cnn, data):
    report = clo.evaluate(cnn, data, budget=8, queries=200, target=2)
    others = [record for record in report.records() if record.label != 2]
    hits = sum(record.attacked_scores.argmax() == 2 for record in others)
    assert report.rows[0].target_success == hits / len(others) > 0.8
    assert report.rows[0].n_robust == sum(record.robust for record in report.records())
    assert not any(record.passes for record in report.records() if record.label == 2)
