"""Checkpoints as training scripts write them."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import robustbench_clo as clo
from robustbench_clo.data import selection

MEAN, STD = torch.tensor([0.3, 0.6, 0.45]), torch.tensor([0.2, 0.25, 0.15])
IMAGES = torch.rand(2, 3, 16, 16)


def network(seed=0, **options):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=3, **options).eval()


def under(prefix, seed=0):
    return {prefix + name: value for name, value in network(seed).state_dict().items()}


def load(content, key="", **options):
    torch.save(content, "w.ckpt")
    return clo.load_model("test_resnet", "w.ckpt" + key, **options)


class Settings(dict):
    pass


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    "content",
    [
        lambda: {"state_dict": under("net._orig_mod.") | {"criterion.weight": torch.ones(3)}},
        lambda: {"model_state": under("module."), "config": Settings(root=Path("data"), rate=np.float32(1))},
        lambda: {"state": {"model": under("")}, "losses": np.ones(9), "rng": np.random.get_state()},
        lambda: under("") | {"epoch": 3, "best": torch.tensor(0.5)},
        lambda: {"weights": under(""), "best_weights": under(""), "val": {"acc": {"mean": 0.9, "std": 0.1}}},
        lambda: {"model": under(""), "callback": Payload()},
    ],
)
def test_the_weights_are_found_and_no_code_runs(content):
    assert torch.allclose(load(content())(IMAGES), network()(2 * IMAGES - 1), atol=1e-6)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        lambda: {"model": under(""), "args": Namespace(mean=MEAN.tolist(), std=STD.tolist())},
        lambda: {"state_dict": under(""), "hyper_parameters": Settings(img_mean=MEAN.numpy(), img_std=STD.numpy())},
        lambda: {"0.mean": MEAN.view(3, 1, 1), "0.std": STD.view(3, 1, 1), **under("1.")},
        lambda: {"mean": MEAN * 255, "std": STD * 255, **under("")},
    ],
)
def test_a_stored_normalisation_is_used_unless_one_is_given(content):
    expected = network()((IMAGES - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1))
    assert torch.allclose((model := load(content()))(IMAGES), expected, atol=1e-5)
    assert "--mean 0.3,0.6,0.45 --std 0.2,0.25,0.15" in model.notes[0]
    assert torch.allclose(load(content(), mean=0, std=1)(IMAGES), network()(IMAGES))


def test_a_normalisation_in_the_metadata_of_a_safetensors_file():
    save_file(under(""), "w.safetensors", {"mean": "[0.25, 0.25, 0.25]", "std": "2"})
    assert torch.allclose(clo.load_model("test_resnet", "w.safetensors")(IMAGES), network()((IMAGES - 0.25) / 2))


def test_averaged_weights_are_named_and_the_others_can_be_chosen():
    content = {"model": under(""), "model_ema": under("module.", 1) | {"n_averaged": torch.tensor(5)}}
    assert torch.equal((model := load(content)).network.fc.weight, network(1).fc.weight)
    assert "under model_ema" in model.notes[0]
    assert torch.equal(load(content, ":model").network.fc.weight, network().fc.weight)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"state_dict": under("student.") | under("teacher.", 1)}, "w.ckpt:state_dict.teacher"),
        (lambda: under("backbone.") | {"head.weight": torch.ones(2, 3)}, "head.weight beside"),
        (lambda: under("") | {"layer5.0.conv1.weight": torch.ones(2)}, "Unexpected"),
        (lambda: {"net": under(""), "mean": 0.1, "std": 1, "args": {"mean": 0.2, "std": 1}}, "several normalisations"),
        (network, "state_dict"),
    ],
)
def test_ambiguous_checkpoints_are_refused(content, message):
    with pytest.raises(clo.CloBenchError, match=message):
        load(content())


def test_a_grey_checkpoint():
    grey = network(in_chans=1)
    found = load(grey.state_dict())(IMAGES[:, :1].expand(-1, 3, -1, -1))
    assert torch.allclose(found, grey(2 * IMAGES[:, :1] - 1), atol=1e-6)


def test_results_from_before_stored_normalisations_were_read_still_verify(monkeypatch):
    torch.save({"model": under(""), "mean": MEAN, "std": STD}, "w.ckpt")
    data, scores = (torch.rand(4, 3, 16, 16), torch.zeros(4, dtype=torch.long)), []
    for version in (2, selection.VERSION):
        monkeypatch.setattr(selection, "VERSION", version)
        report = clo.evaluate("test_resnet", data, "npixel-random", checkpoint="w.ckpt", size=16, budget=1, out="runs")
        scores.append([list(record.clean_scores) for record in report.records()])
    assert scores[0] != scores[1]
    verdicts = clo.verify("runs", dataset=data)
    assert [(list(verdict.problems), verdict.skipped) for verdict in verdicts] == [([], False)] * 2
