"""Zoo entries, and model folders on a mock of the hub."""

import json
import re
import shlex
import shutil
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from toys import noise, tinted, write_folders
from typer.main import get_command
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.models import zoo
from robustbench_clo.models.folder import read_config
from robustbench_clo.models.zoo_entries import ENTRIES, Entry
from robustbench_clo.plugins.chains import Chain

ROOT = Path(__file__).parents[2]
BLIND = {"attack": "npixel-random", "budget": 1, "tuned": False}


def test_the_listed_costs_and_figures_are_the_measured_ones():
    log = json.loads((ROOT / "results/zoo-benchmark.json").read_text())
    for name, entry in ENTRIES.items():
        assert entry.step_seconds == log[f"cost {name.removesuffix('-curriculum')}"]["step_seconds"]
        figures = log.get(f"figures {name}", {"clean": None, "certified": {}})
        assert (entry.clean, entry.certified) == (figures["clean"], figures["certified"])
    assert "62.3% clean" in clo.available("zoo")["zoo:volumizer-grid8"]


def test_stored_weights_are_small_follow_their_recipes_and_name_no_path():
    folders = list(zoo.STORED.iterdir())
    assert {folder.name for folder in folders} == {name for name, entry in ENTRIES.items() if entry.clean}
    assert sum(file.stat().st_size for file in zoo.STORED.glob("*/*")) <= 30e6
    for folder in folders:
        config, entry = read_config(folder), ENTRIES[folder.name]
        assert zoo._follows(entry, config)
        assert (config.dataset, config.test_accuracy) == ("cifar10", entry.clean)
        assert "/" not in (folder / "config.json").read_text()


def test_every_recipe_is_a_command_of_train():
    for entry in ENTRIES.values():
        options = get_command(app).commands["train"].make_context("train", [*shlex.split(entry.options), "--out", "m"])
        assert options.params["steps"] == entry.recipe["steps"]
        Chain.load_installed(entry.recipe.get("defense"))


def test_a_stored_entry_is_evaluated_and_verified_under_its_name():
    data = noise(2, 32), [0, 1]
    report = clo.evaluate("zoo:volumizer-grid8", data, out="runs", **BLIND)
    assert (report.rows[0].model, report.manifests[0].setup.model) == ("zoo:volumizer-grid8",) * 2
    assert not clo.verify("runs", dataset=data)[0].problems


def test_errors_say_how_to_get_an_entry(monkeypatch):
    with pytest.raises(clo.CloBenchError, match="Did you mean resnet18"):
        clo.load_model("zoo:resnet-18")
    monkeypatch.setattr(zoo, "STORED", stored := Path("site-packages/results/zoo"))
    with pytest.raises(clo.CloBenchError, match="not in the installed package") as error:
        clo.load_model("zoo:volumizer-grid8")
    source, target = re.search(r"folder (\S+) of a clone to (\S+),", str(error.value)).groups()
    shutil.copytree(ROOT / source, target)
    assert (clo.load_model("zoo:volumizer-grid8").class_names[0], stored.exists()) == ("airplane", False)


def test_an_entry_is_trained_only_on_request_and_then_found(monkeypatch):
    monkeypatch.setattr("robustbench_clo.training.folders.history_figure", lambda *_: b"")
    monkeypatch.setitem(ENTRIES, "toy", Entry({"model": "mlp", "steps": 2}, step_seconds=600))
    monkeypatch.setattr(zoo, "TRAINING_IMAGES", 12)
    images, labels = tinted(12, side=4)
    write_folders(Path("copy"), images, labels.tolist())
    refused = CliRunner().invoke(app, ["evaluate", "--model", "zoo:toy"])
    assert (refused.exit_code, "about 20 minutes" in refused.stderr) == (2, True)
    assert not zoo.cache_folder("toy").exists()
    command = refused.stderr.partition("clo-bench ")[2].replace("cifar10", "copy")
    assert CliRunner().invoke(app, shlex.split(command.replace("--steps 2", "--steps 1"))).exit_code == 0
    with pytest.raises(clo.CloBenchError, match="not trained by the recipe"):
        clo.load_model("zoo:toy")
    shutil.rmtree(zoo.cache_folder("toy"))
    assert CliRunner().invoke(app, shlex.split(command)).exit_code == 0
    assert clo.evaluate("zoo:toy", **BLIND).rows[0].model == "zoo:toy"


@pytest.fixture
def repository(monkeypatch):
    """The folder that the mock serves as ann/model at the revision v1. What is downloaded lands in `fetched`."""
    served = Path(shutil.copytree(ROOT / "tests/model_format_1", "served"))
    (served / "evil.py").write_text("open('ran', 'w')\nclass Defense: ...")

    def snapshot(name, revision, allow_patterns):
        if (name, revision) != ("ann/model", "v1"):
            raise OSError("404 Repository Not Found")
        Path("fetched").mkdir(exist_ok=True)
        for file in served.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, "fetched")
        return "fetched"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, file, revision: f"{snapshot(name, revision, [file])}/{file}"
    )
    return served


def test_a_model_folder_loads_from_the_hub(repository):
    name, local = "hf-hub:ann/model@v1", clo.load_model(repository)
    images = noise(2, local.preprocessing["input_size"][1], seed=99)
    assert torch.equal(clo.load_model(name)(images / 255), local(images / 255))
    assert clo.evaluate(name, (images, [0, 1]), out="runs", **BLIND).rows[0].model == name
    assert not clo.verify("runs", dataset=(images, [0, 1]))[0].problems
    assert {file.suffix for file in Path("fetched").iterdir()} == {".json", ".safetensors"}
    with pytest.raises(clo.CloBenchError, match="ann/other could not be fetched"):
        clo.load_model("hf-hub:ann/other")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"defense": "served/evil.py:Defense"}, "runs no code"),
        ({"architecture": "served/evil.py:Defense"}, "Unknown model"),
        ({"architecture": "served/evil.py:Defense", "own_network": True}, "runs no code"),
    ],
)
def test_code_that_a_downloaded_config_names_never_runs(change, message, repository):
    config = repository / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(clo.CloBenchError, match=message):
        clo.load_model("hf-hub:ann/model@v1")
    assert not Path("ran").exists()


def test_any_other_repository_goes_to_timm(repository, monkeypatch):
    network = timm.create_model("test_resnet")
    (repository / "config.json").write_text('{"architecture": "test_resnet"}')
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: network)
    assert clo.load_model("hf-hub:ann/model@v1").network is network
