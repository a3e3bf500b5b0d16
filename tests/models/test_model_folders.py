import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import robustbench_clo as clo

TESTS = Path(__file__).parents[1]


def test_model_format_1_still_opens():
    """The fixture is never regenerated: it stands for what users have stored."""
    logits = clo.load_model(TESTS / "model_format_1")(torch.linspace(0, 1, 3 * 256).view(1, 3, 16, 16))
    assert logits[0].tolist() == pytest.approx([0.21548, -0.06587, 0.02395], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer"),
        ({"architecture": "evil.py:run"}, "Unknown model"),
        ({"format": None}, "local-dir:"),
        ({"defense": "evil.py:run"}, "runs no code"),
    ],
)
def test_a_folder_that_is_not_ours_is_refused(change, message, tmp_path):
    config = json.loads((TESTS / "model_format_1/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(clo.CloBenchError, match=message):
        clo.load_model(tmp_path)


def stored_with_made_up_weights(name, folder):
    """The fixture holds the weights' names and shapes, which keeps it small."""
    stored = json.loads((TESTS / f"defended_format_1/{name}.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored["config"]))
    tensors = {}
    for number, (key, shape) in enumerate(sorted(stored["shapes"].items())):
        wave = ((torch.arange(math.prod(shape)).double() ** 2 % 997 + number).sin().float()).view(shape)
        scale = key.endswith(("var", "std")) or (key.endswith("weight") and len(shape) == 1)
        tensors[key] = 1 + wave / 4 if scale else wave / math.prod(shape[1:] or [100]) ** 0.5
    save_file(tensors, folder / "model.safetensors")
    images = (torch.arange(3 * 256.0) ** 2 % 251 * torch.linspace(0, 1, 3 * 256) / 255).view(1, 3, 16, 16)
    return clo.load_model(folder).network.parts(images)[0, [0, -1]].flatten().tolist(), stored["logits"]


@pytest.mark.parametrize("name", ["prosis2d", "prosis3d", "grid", "bands"])
def test_defended_models_of_format_1_still_open(name, tmp_path):
    found, expected = stored_with_made_up_weights(name, tmp_path)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
