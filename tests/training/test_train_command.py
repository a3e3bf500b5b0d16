"""`train` and `inspect` as a user runs them."""

import json
from pathlib import Path

import pytest
from PIL import Image
from toys import DEVICES, pictures_in, tinted, write_folders
from training_runs import run

import robustbench_clo as clo
from robustbench_clo.measures.images import measure


def test_a_trained_folder_is_evaluated_with_no_other_option():
    result = run(
        "train",
        "--model",
        "small-cnn",
        "--dataset",
        "data",
        "--curriculum",
        "mi",
        "--out",
        "m",
        "--steps",
        "12",
        "--batch-size",
        "16",
    )
    config = json.loads(Path("m/config.json").read_text())
    assert (result.exit_code, config["class_names"], config["curriculum"]["name"]) == (
        0,
        ["red", "green", "blue"],
        "mi",
    )
    assert config["history"][-1]["loss"] < config["history"][0]["loss"]
    assert 0 < min(config["history"][-1]["sparsity"].values()) < 1
    assert {file.name for file in Path("m").iterdir()} == {
        "config.json",
        "model.safetensors",
        "trained_on.safetensors",
        "history.png",
    }
    assert Image.open("m/history.png").size == (1000, 700)
    row = json.loads(run("evaluate", "--model", "m", "--queries", "3", "--json").stdout)[0]
    assert (row["model"], row["n"], row["clean_acc"]) == ("m", 30, config["test_accuracy"])
    assert run("verify", "runs").exit_code == 0


@pytest.mark.usefixtures("_no_plot")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mlp", {"optimizer": "sgd", "epochs": 8}),
        ("mlp", {"optimizer": "adagrad", "epochs": 8}),
        ("mlp", {"precision": "bfloat16", "steps": 12}),
        ("mlp", {"recipe": "dissertation", "epochs": 3}),
        ("mlp", {"curriculum": "random:every=2", "steps": 24}),
        ("hardness-cnn", {"steps": 20}),
        ("slice-cnn", {"defense": "volumizer:bands=3,sample=2", "steps": 20}),
        ("slice-cnn", {"defense": "volumizer:grid=3x4", "steps": 20}),
        ("mlp", {"defense": "patchcleanser:masks=2", "steps": 20}),
        ("small-cnn", {"defense": "prosis3d:patch=8,measure=mi", "curriculum": "mi:checks=0", "steps": 20}),
        ("small-cnn", {"defense": "prosis2d:patch=5,originals=true", "steps": 20}),
    ],
)
def test_every_variant_learns(model, options, device):
    accuracy = clo.train(model, "data", "m", device=device, batch_size=16, **options).test_accuracy
    assert clo.evaluate("m", attack="npixel-random", budget=1, tuned=False).rows[0].clean_acc == accuracy > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "smal-cnn"], "Did you mean small-cnn"),
        (["--curriculum", "entrpy"], "Did you mean entropy"),
        (["--curriculum", "mi:scope=all"], "'batch', 'window' or 'dataset'"),
        (["--curriculum", "mi:backups=kdn"], "Unknown measure"),
        (["--steps", "3", "--epochs", "1"], "not both"),
        (["--lr", "nan"], "--learning-rate"),
        (["--optimizer", "lion"], "--optimizer"),
        (["--pretrained"], "no pretrained weights"),
        (["--model", "small-cnn", "--size", "4"], "larger --size"),
        (["--out", "data/m"], "inside the data set"),
        (["--defense", "mine.py:Blur"], "runs no code"),
        (["--defense", "prosis3d"], "(Linear) has no 3D counterpart"),
        (["--defense", "volumizer", "--size", "32"], "option resize"),
    ],
)
def test_mistakes_exit_with_2_and_one_message(arguments, message):
    result = run("train", "--model", "mlp", "--dataset", "data", "--out", "m", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]


def test_inspect_gives_the_spread_by_class_and_draws_it(tmp_path):
    images, labels = tinted(30)
    write_folders(tmp_path / "odd", images, [["$\\frac{$", "[red]b", "c"][label] for label in labels])
    spreads = json.loads(run("inspect", "--dataset", "odd", "--measure", "Entropy", "--out", "shown", "--json").stdout)
    assert [spread["name"] for spread in spreads] == [None, "$\\frac{$", "[red]b", "c"]
    assert spreads[3]["mean"] == pytest.approx(measure("entropy", images[2::3]).mean().item())
    assert pictures_in("shown") == {"entropy-distribution.png", "entropy-sheet.png"}
