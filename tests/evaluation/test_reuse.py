"""A model that has changed in any way reuses neither records nor weights, and one that has not reuses both."""

import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from toys import Function, linear, noise, stored_records

import robustbench_clo as clo
from robustbench_clo.evaluation.sweep import Sweep
from robustbench_clo.models.identity import code_digest
from robustbench_clo.plugins.state import state_digest

IMAGES = noise(12, 8) // 4
IMAGES[:, :, 0, 0] = 7
DATA = IMAGES, linear(8)(IMAGES / 255).argmax(1)
OPTIONS = {"budget": 2, "queries": 20, "tuned": False}
GAIN = 1.0


def amplified(images, gain):
    """Only images with the data's mark change, so that made-up ones show nothing."""
    return torch.where((images[:, :1, :1, :1] * 255).round() == 7, images * gain, images)


class Amplifier(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.network, self.gains, self.settings = linear(8), {"all": [1.0]}, SimpleNamespace(gain=1.0)
        self.array, self.step, self.calls = np.ones(1, np.float32), partial(amplified, gain=1.0), 0

    def forward(self, images):
        self.calls += 1
        gain = self.gains["all"][0] * self.settings.gain * float(self.array[0]) * self.shared * GAIN
        return self.network(self.step(amplified(images, gain * getattr(sys, "toy_gain", 1.0))))


CHANGES = {
    "nested list": lambda model, patch: model.gains.update(all=[-3.0]),
    "namespace": lambda model, patch: patch.setattr(model.settings, "gain", -3.0),
    "array": lambda model, patch: model.array.fill(-3),
    "partial": lambda model, patch: setattr(model, "step", partial(amplified, gain=-3.0)),
    "class attribute": lambda model, patch: patch.setattr(Amplifier, "shared", -3.0),
    "global": lambda model, patch: patch.setitem(globals(), "GAIN", -3.0),
    "beyond any hash": lambda model, patch: patch.setattr(sys, "toy_gain", -3.0, raising=False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_evaluate_scores_the_model_as_it_is_now(change, monkeypatch, tmp_path):
    model = Amplifier()
    assert clo.evaluate(model, DATA, out="runs", **OPTIONS).rows[0].clean_acc == 1
    before = stored_records(tmp_path / "runs")
    change(model, monkeypatch)
    true = float((model(IMAGES / 255).argmax(1) == DATA[1]).double().mean())
    assert clo.evaluate(model, DATA, out="runs", **OPTIONS).rows[0].clean_acc == pytest.approx(true) != 1
    assert before.items() < stored_records(tmp_path / "runs").items()
    assert len({row["name"] for row in clo.leaderboard("runs").rows}) == 2


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_train_refuses_the_folder_of_another_model(change, monkeypatch):
    model, options = Amplifier(), {"steps": 1, "batch_size": 4, "precision": "float32"}
    clo.train(model, DATA, "model", **options)
    clo.train(model, DATA, "model", **options)
    change(model, monkeypatch)
    with pytest.raises(clo.CloBenchError, match="other settings, code or data"):
        clo.train(model, DATA, "model", **options)


def test_a_count_of_calls_is_no_change(monkeypatch):
    model = Amplifier()
    first = clo.evaluate(model, DATA, out="runs", **OPTIONS)
    monkeypatch.setattr(Sweep, "run", None)
    assert clo.evaluate(model, DATA, out="runs", **OPTIONS).rows == first.rows


def test_closures_and_hooks_count():
    def scaled(gain):
        return Function(lambda images: images * gain)

    def hooked(gain):
        layer = nn.Flatten()
        layer.register_forward_hook(lambda layer, inputs, output: output * gain)
        return layer

    for build in (scaled, hooked, nn.LeakyReLU):
        assert state_digest(build(0.5)) == state_digest(build(0.5)) != state_digest(build(0.25))


def test_how_torch_prints_a_model_and_what_it_adds_to_a_layer_do_not_count(monkeypatch):
    model = linear(8)
    before = code_digest(model, None), state_digest(model)
    monkeypatch.setattr(nn.Linear, "extra_repr", lambda layer: "in a later release")
    model[1]._later_bookkeeping = True
    assert (code_digest(model, None), state_digest(model)) == before


def test_frozen_layers_and_the_environment_count_and_an_unread_attribute_does_not(monkeypatch):
    model, options = Amplifier(), {"steps": 1, "batch_size": 4, "precision": "float32"}
    before, model.built_at = state_digest(model), 1.5
    assert state_digest(model) == before
    clo.train(model, DATA, "model", **options)
    model.network[1].bias.requires_grad_(False)
    with pytest.raises(clo.CloBenchError, match="other settings"):
        clo.train(model, DATA, "model", **options)

    def reader():
        return os.environ.get("TOY_GAIN")

    before = state_digest(reader)
    monkeypatch.setenv("TOY_GAIN", "2")
    assert state_digest(reader) != before
