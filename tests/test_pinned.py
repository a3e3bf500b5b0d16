"""Keys, records and weights that must not change unnoticed.

A change to a key repeats users' finished work, and a change to a record needs a higher `version` of its attack.
After a deliberate change, run this file as a script to write `pinned.json` again.
"""

import json
import os
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import noise, tinted

import robustbench_clo as clo

PINNED = Path(__file__).with_name("pinned.json")
EVALUATIONS = {
    "npixel": {"attack": "npixel", "budget": "1,4"},
    "patch": {"attack": "patch", "budget": "3x3", "target": 1},
    "standard": {"attack": "standard:quick", "budget": 4, "defense": "pixel-repair"},
    "sparse-rs": {"attack": "sparse-rs", "budget": 2, "defense": "median", "source": "undefended"},
    "certified": {"attack": "npixel-random", "budget": 1, "defense": "volumizer:grid=2", "skip_certified": True},
}
TRAININGS = {
    "plain": {},
    "curriculum": {"curriculum": "mi:window=2,span=2"},
    "volumizer": {"defense": "volumizer:grid=2"},
    "vax-a-net": {"defense": "vax-a-net"},
}


def network():
    """Its weights are multiples of 1/64, so that their hash is the same on every processor."""
    layers = nn.Conv2d(3, 6, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(54, 4)
    model, generator = nn.Sequential(*layers).eval(), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randint(-32, 33, parameter.shape, generator=generator) / 64
        parameter.data = values * (name.endswith("weight"))
    return model


def evaluated(name):
    model, images = network(), noise(4)
    data = images, model(images / 255).argmax(1)
    report = clo.evaluate(model, data, queries=24, tuned=False, device="cpu", out=name, **EVALUATIONS[name])
    records = list(report.records())
    return {
        "files": sorted(file.relative_to(name).as_posix() for file in Path(name).glob("*/[!.]*")),
        "records": [[each.positions, each.colors, each.passes, each.found_at, each.certified] for each in records],
        "values": [float(score) for each in records for score in each.attacked_scores],
    }


def trained(name):
    settings = {"steps": 4, "batch_size": 8, "optimizer": "sgd", "precision": "float32", "device": "cpu"}
    config = clo.train("mlp", tinted(40, side=8), name, **settings, **TRAININGS[name])
    weights = load_file(Path(name, "model.safetensors"))
    # A random projection of each tensor notices a change to any of its weights.
    directions = (torch.rand(each.shape, generator=torch.Generator().manual_seed(0)) for each in weights.values())
    values = [
        float((each.double() * (along - 0.5)).sum()) for each, along in zip(weights.values(), directions, strict=True)
    ]
    return {"key": config.key, "names": list(weights), "values": values}


CASES = dict.fromkeys(EVALUATIONS, evaluated) | dict.fromkeys(TRAININGS, trained)


@pytest.mark.parametrize("name", CASES)
def test_pinned(name):
    pinned, found = json.loads(PINNED.read_text())[name], CASES[name](name)
    assert found.pop("values") == pytest.approx(pinned.pop("values"), abs=1e-5)  # processors round differently
    assert found == pinned


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        lines = [f"{json.dumps(name)}: {json.dumps(run(name))}" for name, run in CASES.items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
