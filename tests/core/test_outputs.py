"""Files that no run wrote are never replaced or removed."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from toys import picture, pictures_in, tinted, write_folders

import robustbench_clo as clo

QUICK = {"budget": 8, "queries": 20, "tuned": False}
TRAINING = {"steps": 1, "batch_size": 8, "precision": "float32"}
BUILT_IN = b"the user's own"


def plant(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(BUILT_IN)
    return Path(name)


@pytest.mark.parametrize("name", ["sheet.png", "5_clean.png", "5_8.png"])
def test_examples_stop_before_any_attack_at_a_file_in_their_way(name, cnn, data):
    file = plant(f"shown/{name}")
    with pytest.raises(clo.CloBenchError, match=f"{name} would be overwritten"):
        clo.evaluate(cnn, data, save_examples="shown", out="runs", **QUICK)
    assert file.read_bytes() == BUILT_IN
    assert not list(Path("runs").glob("records/*"))


def test_an_example_that_the_user_has_edited_is_the_users(cnn, data):
    clo.evaluate(cnn, data, save_examples="shown", **QUICK)
    assert "20_clean.png" in pictures_in("shown")
    edited, similar = plant("shown/20_clean.png"), plant("shown/99_clean.png")
    clo.evaluate(cnn, data, save_examples="shown", limit=2, **QUICK)
    assert edited.read_bytes() == similar.read_bytes() == BUILT_IN
    assert "21_clean.png" not in pictures_in("shown")


def test_figures_do_not_replace_others_files(cnn, data):
    clo.evaluate(cnn, data, "standard", out="runs", **QUICK)
    picture(data[0][0]).save("photo.png")
    writers = {
        "figures/1-roc.png": lambda: clo.leaderboard("runs", figures="figures"),
        "shown/entropy-sheet.png": lambda: clo.inspect(data, "entropy", out="shown"),
        "prosis.png": lambda: clo.draw("photo.png", defense="prosis2d:patch=4"),
    }
    for name, write in writers.items():
        write()
        write()
        file = plant(name)
        with pytest.raises(clo.CloBenchError, match="would be overwritten"):
            write()
        assert file.read_bytes() == BUILT_IN


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.safetensors", "history.png"])
def test_train_leaves_another_programs_file(name):
    Path("model").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(2)}, f"model/{name}")
    with pytest.raises(clo.CloBenchError, match="another program") as refusal:
        clo.train("mlp", tinted(30), "model", **TRAINING)
    assert "elete" not in str(refusal.value)
    assert list(safetensors.torch.load_file(f"model/{name}")) == ["weight"]


def test_train_says_how_many_training_images_the_weights_hold():
    with pytest.warns(UserWarning, match="copies of [0-9]+ training images"):
        config = clo.train("tiny-cnn", tinted(30), "model", defense="jujutsu", **TRAINING)
    stored = Path("model/model.safetensors").read_bytes()
    assert config.stored_images == sum(image.numpy().tobytes() in stored for image in tinted(30)[0]) > 0
    assert clo.train("tiny-cnn", tinted(30), "plain", **TRAINING).stored_images == 0


def test_without_its_fingerprints_a_model_is_not_scored_on_its_training_images(tmp_path):
    for name, seed in (("photos", 0), ("others", 1)):
        images, labels = tinted(30, seed)
        write_folders(tmp_path / name, images, labels.tolist())
    clo.train("mlp", "photos", "model", **TRAINING)
    Path("model/trained_on.safetensors").unlink()
    with pytest.raises(clo.CloBenchError, match=r"trained_on\.safetensors"):
        clo.evaluate("model", "photos", **QUICK)
    assert "training-images-unknown" in clo.evaluate("model", "others", "standard", out="runs", **QUICK).rows[0].flags
    assert clo.leaderboard("runs").rows[0]["rank"] is None
