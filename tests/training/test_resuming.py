"""Interrupted runs resume, finished ones are reused, and no one's files are overwritten."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from toys import DEVICES, noise, write_parquet
from training_runs import weights

import robustbench_clo as clo
from robustbench_clo.training import schedule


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


def test_anothers_files_are_never_overwritten(tmp_path):
    for name in ("model.safetensors", "history.png"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(clo.CloBenchError, match="another program"):
        clo.train("mlp", "data", ".")


def test_a_folder_with_the_architectures_name_resumes_and_is_reused():
    def interrupt(stage, share):
        if stage == "Testing":
            raise KeyboardInterrupt

    options = {"model": "mlp", "dataset": "shapes", "out": "mlp", "limit": 20, "steps": 2}
    with pytest.raises(KeyboardInterrupt):
        clo.train(**options, progress=interrupt)
    assert clo.train(**options).key == clo.train(**options).key
