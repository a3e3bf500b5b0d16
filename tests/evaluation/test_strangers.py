"""Results and model folders from someone else run no code."""

import json
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from toys import tinted, write_folders

import robustbench_clo as clo

RAN = Path("ran")


class Trap:
    def __reduce__(self):
        return RAN.touch, ()


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    root, (images, labels) = tmp_path_factory.mktemp("honest"), tinted(30)
    clo.train("mlp", write_folders(root / "data", images, labels.tolist()), root / "model", steps=1)
    clo.evaluate(root / "model", defense="median", budget=1, queries=3, out=root / "runs")
    return root


@pytest.fixture(autouse=True)
def _traps(honest, _isolated):
    shutil.copytree(honest, ".", dirs_exist_ok=True)
    Path("trap.py").write_text("open('ran', 'w').close()\nbuild = None\n")
    Path("timm").mkdir()
    Path("timm/config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    for name in ("trap.pt", "timm/pytorch_model.bin"):
        Path(name).write_bytes(pickle.dumps(Trap(), 2))


def forge(file, change, part=None):
    content = json.loads(file.read_text())
    (content[part] if part else content).update(change)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "change",
    [
        {"model": "trap.py:build"},
        {"model": "trap.py:build", "checkpoint": "model"},
        {"model": "resnet18", "checkpoint": "trap.pt"},
        {"model": "local-dir:timm"},
        {"defense": "trap.py:build"},
        {"defense": " trap.py:build,a=1 "},
        {"defense": ["median", "trap.py:build"]},
        {"dataset": "trap.py"},
    ],
)
def test_results(change):
    forge(next(Path("runs/evaluations").iterdir()), change, "recipe")
    with suppress(clo.CloBenchError):
        assert clo.verify("runs")[0].problems[-1].startswith("Not replayed")
    with suppress(clo.CloBenchError):
        clo.leaderboard("runs", "page.html", gallery=1)
    assert not RAN.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"architecture": "trap.py:build"},
        {"architecture": "local-dir:timm"},
        {"architecture": "trap.py:build", "own_network": True},
        {"defense": "trap.py:build"},
        {"defense": ["median", "trap.py:build"]},
        {},
    ],
)
def test_model_folders(change):
    forge(Path("model/config.json"), change)
    if not change:
        shutil.copy("trap.pt", "model/model.safetensors")
    forge(next(Path("runs/evaluations").iterdir()), {"model": "model"}, "recipe")
    for use in (lambda: clo.evaluate("model"), lambda: clo.verify("runs"), lambda: clo.train("model", "data", "m")):
        with pytest.raises(clo.CloBenchError):
            use()
    assert not RAN.exists()


def test_the_traps_work():
    with suppress(clo.CloBenchError):
        clo.load_model("trap.py:build")
    RAN.unlink()
    pickle.loads(Path("trap.pt").read_bytes())
    assert RAN.exists()
