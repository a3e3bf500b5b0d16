"""Models that only look robust."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import v2
from toys import CPU, DEVICES, Function, Scripted, Wrapped, broken, defended, noise, sealed, small_cnn

import robustbench_clo as clo
from robustbench_clo.core.edits import Edits
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.checks import examine
from robustbench_clo.search.protocols import load_attack

BLACK = torch.zeros(40, 3, 4, 4)


def in_numpy(inner, x):
    with torch.no_grad():
        return torch.from_numpy(inner(torch.from_numpy(x.numpy().copy())).numpy())


def one_hot(inner, x):
    return torch.eye(4)[inner(x.round(decimals=4)).argmax(1)]


MASKS = {
    "rounded input": (lambda inner, x: inner((x * 255).round() / 255), ["hidden-gradients"]),
    "detached output": (lambda inner, x: inner(x).detach(), ["hidden-gradients"]),
    "numpy": (in_numpy, ["hidden-gradients"]),
    "saturated softmax": (lambda inner, x: (1e4 * inner(x)).softmax(1), ["probabilities"]),
    "sigmoid": (lambda inner, x: (5 * inner(x)).sigmoid(), ["saturated"]),
    "clipped logarithm": (lambda inner, x: ((30 * inner(x)).softmax(1) + 1e-8).log(), ["saturated"]),
    "one-hot": (one_hot, ["hidden-gradients", "probabilities"]),
    "slight noise": (lambda inner, x: inner(x + 1e-3 * torch.randn_like(x)), ["random"]),
}


@pytest.fixture(scope="module")
def many():
    images = noise(200, seed=3)
    return images, small_cnn()(images / 255).argmax(1)


@pytest.mark.parametrize("budget", [1, "2x2"])
@pytest.mark.parametrize("mask", [*MASKS, "sealed"])
def test_standard_sees_through_hidden_gradients(mask, budget, cnn, many):
    model, flags = (Wrapped(MASKS[mask][0], cnn), MASKS[mask][1]) if mask in MASKS else (sealed(cnn), ["no-gradients"])
    bare, masked = (clo.evaluate(each, many, "standard", budget=budget, queries=300).rows[0] for each in (cnn, model))
    assert 0 < bare.attack_acc < 0.9
    assert abs(masked.attack_acc - bare.attack_acc) <= 0.03
    assert (bare.flags, set(flags) <= set(masked.flags)) == ((), True)


@pytest.mark.parametrize("mask", MASKS)
def test_the_attackers_view_has_the_bare_gradients(mask, cnn):
    images = noise(3) / 255
    view = examine(Engine(Wrapped(MASKS[mask][0], cnn), CPU, 8), images[:1])
    gradients = [engine.gradients_of(images, lambda z: z[:, 0])[1] for engine in (view.engine, Engine(cnn, CPU, 8))]
    assert sorted(view.flags) == MASKS[mask][1]
    assert torch.cosine_similarity(*(each.flatten(1) for each in gradients)).min() > 0.95


@pytest.mark.parametrize(
    "call",
    [
        lambda inner, x: (inner[0](x).softmax(1) + inner[1](x).softmax(1)) / 2,
        lambda inner, x: (inner[0](x) + torch.tensor([0.5, 0, 0, 0])).softmax(1),
    ],
    ids=["ensemble", "later bias"],
)
def test_inner_logits_that_do_not_decide_are_not_used(call):
    model, images = Wrapped(call, nn.ModuleList([small_cnn(0), small_cnn(1)])), noise(20) / 255
    view = examine(Engine(model, CPU, 8), images[:1])
    assert torch.allclose(view.engine.logits(images), model(images).log(), atol=1e-5)


def test_the_view_decides_as_the_model_does_when_a_defense_has_a_second_look(cnn, data):
    def twice(inner, x):
        logits, extreme = inner(x), (x == 1).flatten(1).sum(1) > 12
        if extreme.any():
            logits = logits.index_put([extreme], inner(torch.where(x == 1, 0.5, x)[extreme]))
        return logits.softmax(1)

    model, images = Wrapped(twice, cnn), data[0] / 256
    view = examine(Engine(model, CPU, 8), images[:1])
    images[::2, :, :5] = 1
    assert (cnn(images).argmax(1) != model(images).argmax(1)).any()
    assert torch.equal(view.engine.logits(images).argmax(1), model(images).argmax(1))


@pytest.mark.parametrize("call", [lambda z: 3 * z, lambda z: z.log_softmax(1)], ids=["scaled", "log-softmax"])
def test_outputs_that_are_as_good_as_logits_are_not_flagged(call, cnn):
    assert examine(Engine(Function(call, cnn), CPU, 8), noise(1) / 255).flags == ()


def test_labels_alone_never_count_as_converged(cnn, data):
    row = clo.evaluate(sealed(Wrapped(one_hot, cnn)), data, budget=1, queries=300).rows[0]
    assert (row.flags, row.converged) == (("labels-only", "no-gradients"), False)


def test_a_changed_model_with_saturated_outputs_never_reuses_records(cnn, data):
    def evaluations(levels):
        model = Wrapped(lambda inner, x: (1e4 * inner((x * levels).round() / levels)).softmax(1), cnn)
        clo.evaluate(model, data, budget=1, queries=1, out="out")
        return len(Store("out").manifest_keys())

    assert [evaluations(levels) for levels in (255, 255, 64)] == [1, 1, 2]


@pytest.mark.parametrize("draw", [np.random.rand, random.random])
def test_rare_randomness_is_noticed(draw, cnn):
    model = Wrapped(lambda inner, x: inner(x.flip(3) if draw() < 0.01 else x), cnn)
    assert examine(Engine(model, CPU, 8), noise(1) / 255).flags == ("random",)


def test_records_hold_the_models_own_probabilities(cnn, data):
    model = nn.Sequential(cnn, nn.Softmax(1))
    report = clo.evaluate(model, data, budget=4, queries=30, out="out")
    assert all(record.attacked_scores.sum() == pytest.approx(1) for record in report.records())
    assert any("probabilities" in note for note in report.notes)
    assert not clo.verify("out", model, data)[0].problems


def test_probabilities_with_restricted_classes(cnn, data):
    images, labels = data[0][data[1] < 2], data[1][data[1] < 2]
    saturated = Function(lambda logits: (30 * logits).softmax(1), cnn)
    row = clo.evaluate(saturated, (images, labels), budget=8, queries=60, restrict_classes=True).rows[0]
    assert ("probabilities" in row.flags, row.n_robust) == (True, 0)


@pytest.mark.parametrize("attack", ["spgd", "foolbox:L0FMN"])
def test_without_gradients_scores_take_over(attack, cnn, data):
    report = clo.evaluate(sealed(cnn), data, attack, budget=8, queries=100)
    assert (report.rows[0].flags, report.rows[0].n_robust) == (("no-gradients",), 0)
    assert {record.stage for record in report.records() if record.broken} == {"fallback"}


def test_a_score_based_attack_beating_gradients_is_flagged(cnn, data):
    def flagged(model):
        rows = clo.evaluate(model, data, ["spgd", "sparse-rs"], budget=4, queries=60).rows
        return [row.attack for row in rows if "scores-beat-gradients" in row.flags]

    assert flagged(Function(lambda z: 2 * z.detach() - z, cnn)) == ["spgd"]
    assert flagged(nn.Sequential(nn.Flatten(), nn.Linear(432, 4))) == []


def test_a_cascade_whose_score_stage_does_the_work_is_flagged(cnn, data):
    def late(arena):
        with arena.stage("blind", 50):
            load_attack("sparse-rs").instance.run(arena)

    cascade = Scripted(late)
    cascade.score_stages = ("blind",)
    assert clo.evaluate(cnn, data, cascade, budget=8, queries=50).rows[0].flags == ("scores-beat-gradients",)


def coin(draw):
    """Wrong with a probability equal to the first red value."""
    return Function(lambda x: torch.stack([draw(len(x)).to(x), x[:, 0, 0, 0]], 1))


def brighten(value):
    def run(arena):
        while len(rows := arena.open()):
            arena.margins(
                rows, Edits(torch.zeros(len(rows), 1, dtype=torch.long), torch.full((len(rows), 1, 3), value))
            )

    return Scripted(run)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "draw",
    [torch.rand, lambda n: torch.tensor(np.random.rand(n)), lambda n: torch.full((n,), random.random())],
    ids=["torch", "numpy", "one draw per batch"],
)
def test_a_random_model_is_judged_by_the_majority_not_by_luck(draw, device):
    options = {"budget": 1, "queries": 50, "device": device}
    rarely = clo.evaluate(coin(draw), (BLACK, [0] * 40), brighten(0.15), **options).rows[0]
    mostly = clo.evaluate(coin(draw), (BLACK, [0] * 40), brighten(0.85), out="out", **options)
    assert (rarely.flags, rarely.attack_acc, mostly.rows[0].attack_acc) == (("random",), 1, 0)
    assert np.mean([record.attacked_scores[1] for record in mostly.records()]) == pytest.approx(0.85, abs=0.15)
    assert not clo.verify("out", coin(draw), (BLACK, [0] * 40), device=device)[0].problems


def test_the_attack_never_meets_the_jurys_draws():
    seeds, attacking = set(), []

    def draw(count):
        if attacking:
            seeds.add(torch.initial_seed())
        return torch.rand(count)

    def run(arena):
        attacking.append(True)
        brighten(0.9).run(arena)
        attacking.clear()

    clo.evaluate(coin(draw), (BLACK, [0] * 40), Scripted(run), budget=1, out="out")
    store = Store("out")
    vote_seeds = store.read_manifest(*store.manifest_keys()).vote_seeds
    assert len(set(vote_seeds)) == 25
    assert seeds
    assert not seeds & set(vote_seeds)


def test_a_random_models_run_repeats_and_its_curve_never_rises(cnn, data):
    model = Function(lambda logits: logits + 0.5 * torch.randn_like(logits), cnn)
    first, second = (clo.evaluate(model, data, budget="1-4", queries=12, tuned=False) for _ in range(2))
    assert [record.positions for record in first.records()] == [record.positions for record in second.records()]
    assert broken(first, 1) <= broken(first, 2) <= broken(first, 3) <= broken(first, 4) != set()


def test_a_generator_of_its_own_is_noticed_inside_a_library_layer(cnn, data):
    def noisy(generator, images):
        return images + 0.05 * torch.randn(images.shape, generator=generator)

    model = torch.nn.Sequential(v2.Lambda(partial(noisy, torch.Generator().manual_seed(0))), cnn)
    assert clo.evaluate(model, data, budget=1, queries=2, limit=4).rows[0].flags == ("random",)


class NoisyOutput(nn.Module):
    """Only its output is random, and not the scores that it offers to a search."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images + 0.1 * torch.randn_like(images))

    def search_scores(self, images):
        return self.network(images)


@pytest.mark.parametrize("defense", ["volumizer:grid=2", "volumizer:grid=2,vote=runoff", "patchcleanser:patch=2x2"])
def test_randomness_is_found_behind_two_layers_of_search_scores(defense, cnn):
    model = defended(defense, NoisyOutput(cnn))
    assert "random" in examine(Engine(model, CPU, 8), noise(1) / 255).flags
