import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from toys import DEVICES, noise, overridden, pictures_in, tinted, write_folders, write_parquet
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.curricula.specs import CurriculumSpec
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.measures.images import measure
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.training import schedule
from robustbench_clo.training.augmenting import augmented
from robustbench_clo.training.new_network import new_network_for
from robustbench_clo.training.settings import choose_settings

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    for split, count in (("train", 120), ("test", 30)):
        images, labels = tinted(count, seed=count)
        write_parquet(tmp_path / f"data/{split}.parquet", images, labels.tolist(), ["red", "green", "blue"], group=200)


@pytest.fixture
def _no_plot(monkeypatch):
    monkeypatch.setattr("robustbench_clo.training.folders.history_figure", lambda *_: b"")


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def run(*arguments):
    return CliRunner().invoke(app, overridden(arguments))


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


@pytest.mark.usefixtures("_no_plot")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"model": "small-cnn", "curriculum": "mi:tolerance=-0.9,span=2,backups=l1"},
        {"model": "hardness-cnn", "curriculum": "kl:span=2,tolerance=9"},
        {"model": "mlp", "optimizer": "adagrad", "curriculum": "mv"},
        {"model": "slice-cnn", "defense": "volumizer:bands=2"},
        {"model": "test_resnet", "defense": "prosis3d"},
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(options, device, monkeypatch):
    options = {**options, "dataset": "data", "steps": 9, "batch_size": 16, "device": device}
    whole, shares = clo.train(out="whole", **options), []
    monkeypatch.setattr(schedule, "CHECKPOINT_SECONDS", 0)

    def interrupt(stage, share):
        if stage == "Training":
            shares.append(share)
            if len(shares) in (3, 7):
                raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            clo.train(out="broken", **options, progress=interrupt)
    with pytest.raises(clo.CloBenchError, match="unfinished run with other"):
        clo.train(out="broken", **options, seed=1)
    with pytest.raises(clo.CloBenchError, match="unfinished"):
        clo.evaluate("broken")
    resumed = clo.train(out="broken", **options, progress=interrupt)
    assert (len(shares), resumed.history, resumed.checks) == (9, whole.history, whole.checks)
    assert weights("broken") == weights("whole")


def test_a_killed_process_resumes_to_the_same_weights(tmp_path):
    script = (
        "import robustbench_clo as clo, robustbench_clo.training.schedule as schedule\n"
        "schedule.CHECKPOINT_SECONDS = 0\n"
        "clo.train('mlp', 'data', 'killed', steps=60, batch_size=16, device='cpu')"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as job:
        while not (tmp_path / "killed/checkpoint.safetensors").exists() and job.poll() is None:
            time.sleep(0.01)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    for out in ("killed", "whole"):
        clo.train("mlp", "data", out, steps=60, batch_size=16, device="cpu")
    assert weights("killed") == weights("whole")


@pytest.mark.usefixtures("_no_plot")
def test_the_controllers_verdicts_and_its_rollback():
    def trained(curriculum):
        config = clo.train("small-cnn", "data", curriculum, curriculum=curriculum, steps=6, batch_size=16)
        return [(check.step, check.measure, check.verdict) for check in config.checks], weights(curriculum), config

    content = trained("mi:checks=2,span=2,tolerance=99")
    assert content[:2] == ([(0, "mi", "continue"), (3, "mi", "continue")], trained("mi:checks=0")[1])
    unfit = trained("mi:span=2,tolerance=-0.99,backups=l1+kl")
    assert unfit[:2] == ([(0, "mi", "rerun"), (0, "l1", "rerun"), (0, "kl", "terminate")], trained("none")[1])
    worse, _, better = sorted(unfit[2].checks, key=lambda check: -check.omega)
    between = (worse.omega + better.omega) / 2 - 1
    saved = trained(f"{worse.measure}:checks=1,span=2,tolerance={between:.9f},backups={better.measure}")
    assert saved[0] == [(0, worse.measure, "rerun"), (0, better.measure, "continue")]
    assert saved[1] == trained(f"{better.measure}:checks=0")[1] != trained("none")[1]


@pytest.mark.usefixtures("_no_plot")
def test_a_finished_folder_is_reused_and_never_overwritten():
    first, stored = clo.train("mlp", "data", "m", steps=2), weights("m")
    Path("m/trained_on.safetensors").unlink()
    assert clo.train("mlp", "data", "m", steps=2) == first
    assert not Path("m/trained_on.safetensors").exists()
    Path("data").rename("moved")
    write_parquet(Path("moved/test.parquet"), noise(9, 16), [0] * 9, ["red", "green", "blue"])
    again = clo.train("mlp", "moved", "m", steps=2)
    assert (again.history, clo.evaluate("m", budget=1, queries=1).rows[0].clean_acc) == (
        first.history,
        again.test_accuracy,
    )
    with pytest.raises(clo.CloBenchError, match="other settings"):
        clo.train("mlp", "moved", "m", steps=3)
    assert weights("m") == stored


@pytest.mark.usefixtures("_no_plot")
def test_a_diverging_run_stops_and_a_lower_rate_may_follow(monkeypatch):
    monkeypatch.setattr(schedule, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(clo.CloBenchError, match=r"diverged.*--learning-rate"):
        clo.train("mlp", "data", "m", optimizer="sgd", learning_rate=1e3, steps=30)
    assert clo.train("mlp", "data", "m", steps=2).history


@pytest.mark.usefixtures("_no_plot")
def test_without_a_test_split_only_unseen_images_are_scored(tmp_path, monkeypatch):
    images, labels = tinted(60)
    write_folders(tmp_path / "all", images, [f"class {label}" for label in labels.tolist()])
    seen, real = [], schedule.run
    monkeypatch.setattr(
        schedule, "run", lambda log, trainer, *rest: seen.append(trainer.data.images) or real(log, trainer, *rest)
    )
    clo.train("mlp", "all", "m", steps=2)
    shutil.copytree("all", "moved")
    for dataset in (None, "moved"):
        scored = images[
            [int(Path(record.image).stem) for record in clo.evaluate("m", dataset, budget=1, queries=1).records()]
        ]
        assert (len(seen[0]), len(scored), len(torch.cat([seen[0], scored]).unique(dim=0))) == (54, 6, 60)
    assert clo.evaluate(clo.load_model("m"), (images, labels), budget=1, queries=1, limit=4).rows[0].n == 4
    assert clo.evaluate("m", (images, labels), budget=1, queries=1).rows[0].n == 6


@pytest.mark.usefixtures("_no_plot")
def test_training_images_are_scored_only_on_request(tmp_path):
    (tmp_path / "data/test.parquet").unlink()
    clo.train("mlp", "data", "m", steps=1)
    assert clo.evaluate("m", budget=1, queries=1).rows[0].n == 12
    report = clo.evaluate("m", split="train", budget=1, queries=1)
    assert (report.rows[0].n, any("trained on 108" in note for note in report.notes)) == (120, True)


@pytest.mark.usefixtures("_no_plot")
def test_layouts_as_people_have_them(tmp_path):
    images, names = noise(12, 8), ["cafe\u0301", "A", "a"] * 4

    def counts(dataset):
        config = clo.train("mlp", dataset, f"model of {dataset}", steps=1, validation=0.25)
        scored = clo.evaluate(f"model of {dataset}", budget=1, queries=1).rows[0].n
        return len(config.class_names), *config.images.values(), scored

    write_folders(tmp_path / "vehicles", images, ["bus", "train"] * 6)
    assert counts("vehicles") == (2, 9, 3, 0, 3)
    write_folders(tmp_path / "three/train", images, names)
    write_folders(tmp_path / "three/val", 255 - images[:2], names[:2])
    write_folders(tmp_path / "three", images[:1], ["test"])
    assert counts("three") == (3, 9, 3, 2, 2)
    lines = [
        f"{file},{row % 2 * 2 - 1},{'test' if row < 4 else 'Train'}"
        for row, file in enumerate(Path("vehicles").rglob("*.png"))
    ]
    Path("list.csv").write_text("\n".join(["path,label,split", *lines]))
    assert counts("list.csv") == (2, 6, 2, 4, 4)
    for split in ("Training", "Testing"):
        write_folders(tmp_path / "odd" / split, images, names)
    with pytest.raises(clo.CloBenchError, match="taken for classes"):
        counts("odd")


def test_anothers_files_are_never_overwritten(tmp_path):
    for name in ("model.safetensors", "history.png"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(clo.CloBenchError, match="another program"):
        clo.train("mlp", "data", ".")


def test_pacing_reaches_all_images_within_any_budget():
    images, labels = tinted(300)
    samplers = [
        CurriculumSpec.parse("random").sampler(images, labels, 10, steps, 0, "cpu", None) for steps in (70, 3500)
    ]
    assert (
        [samplers[0].available(step) for step in (0, 11, 12)]
        == [samplers[1].available(step) for step in (0, 599, 600)]
        == [12, 298, 300]
    )


@pytest.mark.usefixtures("_no_plot")
def test_the_test_split_changes_no_weight(tmp_path):
    clo.train("mlp", "data", "first", steps=3)
    write_parquet(tmp_path / "data/test.parquet", noise(9, 16), [0] * 9, ["red", "green", "blue"])
    clo.train("mlp", "data", "second", steps=3)
    assert weights("first") == weights("second")


@pytest.mark.usefixtures("_no_plot")
@pytest.mark.parametrize(
    ("defense", "sides"), [(None, (160, None)), ("prosis2d", (16, (160, 160))), ("volumizer:2", (16, (8, 8)))]
)
def test_fine_tuning_starts_from_the_weights_and_upscales_inside_a_defense(defense, sides, monkeypatch):
    import timm

    create, published = timm.create_model, timm.create_model("test_resnet")

    def offline(name, pretrained, **options):
        network = create(name, **options)
        if pretrained:
            network.conv1.load_state_dict(published.conv1.state_dict())
        return network

    monkeypatch.setattr(timm, "create_model", offline)
    config = clo.train("test_resnet", "data", "m", defense=defense, pretrained=True, steps=2, batch_size=4)
    assert (config.architecture, config.small_stem, config.settings["optimizer"]) == (
        "test_resnet.r160_in1k",
        False,
        "adam",
    )
    assert (config.preprocessing["input_size"][1], config.network_size) == sides
    assert torch.allclose(next(clo.load_model("m").parameters()), published.conv1[0].weight, atol=3e-3)
    assert clo.evaluate("m", budget=1, queries=1).rows[0].clean_acc == config.test_accuracy


@pytest.mark.parametrize(("name", "cells"), [("resnet18", 16), ("efficientnet_b0", 4), ("vit_tiny_patch16_224", 65)])
def test_the_stem_suits_small_images(name, cells):
    start = new_network_for(name, False, None, open_image_set("shapes"), Chain())
    features = start.build(noise(2, 32)).network.forward_features(torch.zeros(2, 3, 32, 32))
    assert (start.size, features[0, 0].numel() if features.ndim == 4 else features.shape[1]) == ((32, 32), cells)


def test_the_published_recipes():
    def settings(recipe, shuffled=False):
        return choose_settings(
            recipe, {}, images=800, pixels=1024, batch_norm=False, pretrained=False, shuffled=shuffled
        )

    assert [settings("dissertation").rate(step) for step in (0, 99, 200)] == pytest.approx([0.01, 0.01, 0.01 * 0.94**2])
    assert (settings("hardness").steps, settings("hardness").rate(250)) == (3500, pytest.approx(0.03 / 1.1**2))
    assert settings("hardness", shuffled=True).rate(700) == pytest.approx(0.035 / 1.8)


def test_augmentation_gives_reflected_shifts_and_mirror_images():
    image = noise(1, 32)
    padded = F.pad(image, (2, 2, 2, 2), "reflect")[0]
    crops = torch.stack([padded[:, y : y + 32, x : x + 32] for y in range(5) for x in range(5)])
    torch.manual_seed(0)
    found = augmented(image.expand(800, -1, -1, -1), torch.arange(800))
    assert torch.equal(found.unique(dim=0), torch.cat([crops, crops.flip(3)]).unique(dim=0))


def test_shapes_are_fixed_and_the_splits_differ():
    def first(split):
        return [image.tobytes() for _, image in open_image_set("shapes", split).read(range(30))]

    assert first("train") == first("train")
    assert len({*first("train"), *first(None)}) == 60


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


def test_the_documented_loop_runs():
    images, labels = tinted(256)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
    names = {"images": images, "labels": labels, "model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.02)}
    exec(re.search(r"```python\n(.*?)```", (TESTS.parent / "docs/curricula.md").read_text(), re.DOTALL)[1], names)
    assert (model(images / 255).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.usefixtures("_no_plot")
@pytest.mark.parametrize(("defense", "precision"), [(None, "bfloat16"), ("prosis3d:patch=2", "float32")])
def test_a_cpu_trains_in_fp32_where_a_stride_exceeds_its_map(defense, precision):
    config = clo.train(
        "test_resnet", "data", "m", defense=defense, steps=1, batch_size=4, precision="bfloat16", device="cpu"
    )
    assert config.settings["precision"] == precision


def test_a_folder_with_the_architectures_name_resumes_and_is_reused():
    def interrupt(stage, share):
        if stage == "Testing":
            raise KeyboardInterrupt

    options = {"model": "mlp", "dataset": "shapes", "out": "mlp", "limit": 20, "steps": 2}
    with pytest.raises(KeyboardInterrupt):
        clo.train(**options, progress=interrupt)
    assert clo.train(**options).key == clo.train(**options).key
