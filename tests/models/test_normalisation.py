"""--mean and --std, and the check that asks for them."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torchvision.transforms import Normalize
from toys import Function, linear, noise, small_cnn

import robustbench_clo as clo
from robustbench_clo.evaluation import opening
from robustbench_clo.evaluation.normalisation_check import _clearly_better
from robustbench_clo.models.normalisation import parse_normalisation

BLIND = {"attack": "npixel-random", "budget": 1, "queries": 1, "tuned": False}
IMAGENET = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}


def trained_behind(mean, std):
    """A network that is always right behind this normalisation, and its data."""
    network, images = linear(12, 4), noise(100)
    inputs = Normalize(mean, std)(images / 255)
    network[1].bias.data -= network(inputs).mean(0).detach()
    network[1].weight.data += (shift := torch.linspace(-0.01, 0.01, 4)[:, None])
    network[1].bias.data -= shift[:, 0] * inputs.flatten(1).sum(1).mean()
    return network, (images, network(inputs).argmax(1))


@pytest.mark.parametrize("given", ["0.5", "1/2", "[0.5, 0.5, 0.5]", "0.5 0.5 0.5", 0.5, np.full((3, 1, 1), 0.5)])
def test_spellings(given):
    assert parse_normalisation(given, given) == ((0.5,), (0.5,))


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        (0.5, None, "together"),
        ("1,2", 1, "three"),
        ("nan", 1, "three"),
        (0, 0, "above 0"),
        (127.5, 127.5, "--mean 0.5"),
    ],
)
def test_mistakes(mean, std, message):
    with pytest.raises(clo.CloBenchError, match=message):
        parse_normalisation(mean, std)


@pytest.mark.parametrize("limit", [None, 8])
def test_a_missing_normalisation_stops_the_run_and_names_the_fix(limit):
    network, data = trained_behind([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with pytest.raises(clo.CloBenchError, match=r"100 with ImageNet.*--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"):
        clo.evaluate(network, data, limit=limit, **BLIND)


def test_pixels_from_0_to_255_are_recognised():
    network, data = trained_behind(0, 1 / 255)
    with pytest.raises(clo.CloBenchError, match="--mean 0 --std 1/255"):
        clo.evaluate(network, data, **BLIND)
    assert clo.evaluate(network, data, mean="0", std="1/255", **BLIND).rows[0].clean_acc == 1


def test_given_values_settle_it_and_verify_finds_them(monkeypatch):
    network, data = trained_behind([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert clo.evaluate(network, data, out="runs", **IMAGENET, **BLIND).rows[0].clean_acc == 1
    insisted = clo.evaluate(network, data, out="runs", mean=0, std=1, **BLIND)
    assert insisted.rows[0].clean_acc < 0.6
    assert any("normalisation looks wrong" in note for note in insisted.notes)
    with monkeypatch.context() as unchecked:
        unchecked.setattr(opening, "advice_on_normalisation", lambda *arguments: None)
        clo.evaluate(network, data, out="runs", seed=1, **BLIND)
    assert [(each.problems, each.skipped) for each in clo.verify("runs", network, data)] == [([], False)] * 3


@pytest.mark.parametrize("seed", range(4))
def test_weak_models_are_not_stopped(seed):
    labels = torch.randint(4, (100,), generator=torch.Generator().manual_seed(seed))
    clo.evaluate(small_cnn(seed), (noise(100, seed=seed), labels), **BLIND)


def test_naming_the_only_class_is_no_gain():
    model = Function(lambda x: torch.stack([0.3 + 0 * x.mean((1, 2, 3)), x.mean((1, 2, 3))], 1))
    assert clo.evaluate(model, (noise(40), [0] * 40), **BLIND).rows[0].clean_acc == 0


@pytest.mark.parametrize(("wins", "losses"), [(9, 0), (10, 0), (20, 4), (20, 5), (30, 10), (31, 10), (0, 0)])
def test_the_decision_is_that_of_the_exact_test(wins, losses):
    other, own = [True] * wins + [False] * losses + [True] * 20, [False] * wins + [True] * (losses + 20)
    expected = wins > 0 and binomtest(wins, wins + losses, alternative="greater").pvalue <= 0.001
    assert _clearly_better(other, own, list(range(len(own))), 0.001) == expected


def test_a_grey_model_takes_one_number():
    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 2))
    with pytest.raises(clo.CloBenchError, match="one number each"):
        clo.evaluate(model, (noise(2), [0, 1]), **IMAGENET, **BLIND)
