import pytest
import torch
from toys import DEVICES, Function, Scripted, arena_for, broken, linear, noise, picture

import robustbench_clo as clo
from robustbench_clo.attacks.npixel import NPixel
from robustbench_clo.attacks.patch import PatchSearch
from robustbench_clo.attacks.patch_rs import PatchRS
from robustbench_clo.attacks.sparse_rs import SparseRS
from robustbench_clo.attacks.spgd import SparsePGD
from robustbench_clo.core.edits import CORNERS

ON_PIXELS = [
    "art",
    "foolbox",
    "foolbox:SaltAndPepperNoise",
    "npixel",
    "npixel-de",
    "npixel-random",
    "sparse-rs",
    "spgd",
    "standard",
]
ON_PATCHES = [
    "art:AdversarialPatch,max_iter=2",
    "patch",
    "patch:gradients=false",
    "patch-rs",
    "patch-universal:steps=10,rotation=180",
    "standard",
    "sticker:sticker.png,rotation=45,scale=0.8",
]
CASES = [*((attack, "1,4,16") for attack in ON_PIXELS), *((attack, "1x1,3x3,25%") for attack in ON_PATCHES)]


@pytest.fixture(autouse=True)
def _sticker(_isolated):
    picture(noise(1, 9)[0]).save("sticker.png")


def training(attack):
    return (
        {"train_data": (noise(16, seed=5), [0] * 16)} if "universal" in attack or "AdversarialPatch" in attack else {}
    )


def test_no_attack_is_left_out_here():
    assert {attack.partition(":")[0] for attack, _ in CASES} == set(clo.available("attacks"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("attack", "budgets"), CASES)
def test_every_attack_keeps_its_budgets_and_its_edits_replay(attack, budgets, device, cnn, data):
    options = {"queries": 60, "device": device, **training(attack), "out": "out"}
    report = clo.evaluate(cnn, data, attack, budget=budgets, **options)
    assert broken(report, report.rows[-1].budget)
    for record in report.records():
        image = data[0][record.index].clone()
        image.view(3, -1)[:, record.positions] = torch.tensor(record.colors, dtype=torch.uint8).view(-1, 3).T
        changed = (image != data[0][record.index]).any(0).nonzero()
        if side := {"1x1": 1, "3x3": 3, "25%": 6}.get(record.budget):
            assert not len(changed) or (changed.amax(0) - changed.amin(0)).max() < side
        else:
            assert len(changed) <= int(record.budget)
        assert record.passes <= 60
        assert cnn(image[None] / 255)[0].tolist() == pytest.approx(record.attacked_scores, abs=1e-4)
        assert torch.equal(record.paint(data[0][record.index]), image)
    assert not clo.verify("out", cnn, data, device=device)[0].problems
    assert all(parameter.grad is None and parameter.requires_grad for parameter in cnn.parameters())


@pytest.mark.parametrize(("attack", "budgets"), [case for case in CASES if case[0] != "foolbox"])  # L0FMN draws nothing
def test_the_seed_decides_the_records(attack, budgets, cnn, data):
    def edits(seed):
        model, few = Function(lambda z: z.sin() + torch.tensor([50.0, 0, 0, 0]), cnn), (data[0][:8], [0] * 8)
        options = {"budget": budgets.split(",")[-1], "queries": 30, "seed": seed, "tuned": False, **training(attack)}
        report = clo.evaluate(model, few, attack, **options)
        return [(record.positions, record.colors) for record in report.records()]

    state = torch.get_rng_state()
    assert edits(1) == edits(1) != edits(2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("attack", ["npixel", "npixel-de:population=10", "sparse-rs"])
def test_a_search_inherits_successes_for_free(attack, cnn, data):
    report = clo.evaluate(cnn, data, attack, budget="1,2", queries=40)
    assert set() < broken(report, 1) <= broken(report, 2)
    early = {record.index for record in report.records() if record.budget == "1" and 0 < (record.found_at or 0) < 40}
    assert not any(record.passes for record in report.records() if record.budget == "2" and record.index in early)


def test_an_attack_may_be_a_module(cnn, data):
    class Module(Scripted, torch.nn.Module):
        pass

    assert clo.evaluate(cnn, data, Module(SparseRS().run), budget=16).rows[0].delta > 0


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


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(
    ("attack", "budget"),
    [
        *((attack, budget) for attack in ("npixel", "standard") for budget in (1, 3, 16)),
        *((attack, budget) for attack in ("patch", "standard") for budget in ("1x1", "2x2", "4x4")),
    ],
)
def test_the_best_edit_of_a_linear_model_is_found(attack, budget, classes):
    model, images = linear(8, classes), noise(6, 8)
    model[1].bias.data[0] = 50  # out of reach, so the search goes on to the optimum
    weights = (model[1].weight[0] - model[1].weight[1:]).detach().view(-1, 3, 8, 8)
    report = clo.evaluate(model, (images, [0] * 6), attack, budget=budget, queries=120)
    for image, record in zip(images / 255, report.records(), strict=True):
        gains = (weights * (image - (weights < 0).float())).sum(1)  # of each pixel, against each rival
        if side := report.rows[0].side:
            best = gains.unfold(1, side, 1).unfold(2, side, 1).sum((3, 4)).amax((1, 2))
        else:
            best = gains.flatten(1).topk(budget).values.sum(1)
        optimum = (torch.tensor(record.clean_scores[0] - record.clean_scores[1:]) - best).min()
        assert record.attacked_scores[0] - record.attacked_scores[1:].max() == pytest.approx(optimum.item(), abs=2e-5)


def test_spgd_finds_the_pixels_that_matter():
    model, images = linear(8), noise(6, 8) // 2
    model[1].weight.data *= 0.01
    model[1].weight.data.view(2, 3, 64)[1, :, [5, 30, 47]] = 1
    model[1].bias.data[0] = 50
    arena = arena_for(model, images, torch.zeros(6, dtype=torch.long), 3, queries=60)
    SparsePGD().run(arena)
    assert arena.best.positions.tolist() == [[5, 30, 47]] * 6
    assert (arena.best.colors == 1).all()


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


@pytest.mark.parametrize(("ours", "peer", "budget"), [(NPixel(), SparseRS(), 4), (PatchSearch(), PatchRS(), "3x3")])
@pytest.mark.parametrize("hide", [torch.Tensor.detach, lambda z: 2 * z.detach() - z], ids=["none", "reversed"])
def test_our_searches_match_sparse_rs_where_gradients_mislead(ours, peer, budget, hide, cnn):
    images = noise(48)
    labels = torch.zeros(48, dtype=torch.long)
    model = Function(lambda logits: hide(logits) + torch.tensor([50.0, 0, 0, 0]), cnn)

    def gain(attack):
        arena = arena_for(model, images, labels, budget, queries=400)
        before = arena.best_margin
        attack.run(arena)
        return (before - arena.best_margin).mean()

    # No image can break, so restarts and trials of other shapes are spent in vain.
    assert gain(ours) > 0.92 * gain(peer)


def test_sparse_rs_follows_the_published_schedule():
    steps = [1, 50, 51, 201, 501, 1001, 2001, 4001, 6001, 8001]
    assert [SparseRS(0.6).swaps(step, 10_000, 1001) for step in steps] == [300, 300, 150, 120, 100, 75, 60, 50, 40, 30]
    assert SparseRS(0.6).swaps(6, 1000, 1001) == 150
    assert SparseRS().swaps(9000, 10_000, 2) == 1


def test_patch_rs_follows_the_published_schedule():
    assert [PatchRS(1).square(step, 10_000, 64) for step in (10, 11, 51, 501, 2001, 8001)] == [64, 45, 32, 16, 8, 2]
    assert PatchRS(1).square(6, 1000, 64) == 32


def test_a_patch_sweep_never_rises_and_inherits_for_free(cnn, data):
    report = clo.evaluate(cnn, data, "patch", queries=30)
    assert [(row.budget, row.side) for row in report.rows] == [("1%", 1), ("2%", 1), ("5%", 2), ("10%", 3), ("25%", 6)]
    assert set() < broken(report, "1%") == broken(report, "2%") <= broken(report, "5%") <= broken(report, "25%")
    assert not any(r.passes for r in report.records() if r.budget == "25%" and r.index in broken(report, "1%"))


@pytest.mark.parametrize("attack", ["patch", "patch:gradients=false", "patch-rs", "standard"])
@pytest.mark.parametrize("queries", [1, 2, 7, 45])
def test_patches_on_oblong_images_at_any_effort(attack, queries, cnn):
    images = noise(5, 20)[:, :, :6]
    model = Function(lambda logits: logits + torch.tensor([50.0, 0, 0, 0]), cnn)
    report = clo.evaluate(model, (images, [0] * 5), attack, budget="2x2,25%", queries=queries)
    assert {record.passes for record in report.records()} == {queries}
    assert max(len(record.positions) for record in report.records()) in ((25,) if queries > 2 else (4, 25))


@pytest.mark.parametrize("budget", [8, "4x4"])
def test_a_target_is_aimed_at_and_beta_stays_untargeted(budget, cnn, data):
    report = clo.evaluate(cnn, data, budget=budget, queries=200, target=2)
    others = [record for record in report.records() if record.label != 2]
    hits = sum(record.attacked_scores.argmax() == 2 for record in others)
    assert report.rows[0].target_success == hits / len(others) > 0.8
    assert report.rows[0].n_robust == sum(record.robust for record in report.records())
    assert not any(record.passes for record in report.records() if record.label == 2)
