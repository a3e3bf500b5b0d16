"""Two processes on loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import worker_script
from hypothesis import given
from hypothesis import strategies as st
from toys import stored_records, tinted, write_parquet

import robustbench_clo as clo
from robustbench_clo.models.folder import read_config
from robustbench_clo.runtime.workers import Workers

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(*arguments, cwd=None, workers=2, gpu=False):
    start = [*TORCHRUN, "--nproc-per-node", str(workers)] if workers > 1 else [sys.executable]
    env = os.environ | LOOPBACK | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    options = {"cwd": cwd, "env": env, "capture_output": True, "text": True, "timeout": 300}
    return subprocess.run([*start, *map(str, arguments)], check=False, **options)


def write_data(root):
    for split, count in (("train", 60), ("test", 20)):
        images, labels = tinted(count, seed=count)
        write_parquet(root / f"data/{split}.parquet", images, labels.tolist(), ["red", "green", "blue"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same work in `one` and `two`."""
    root = tmp_path_factory.mktemp("workers")
    write_data(root)
    for name, workers in (("one", 1), ("two", 2)):
        result = launch(worker_script.__file__, "all", name, cwd=root, workers=workers)
        assert result.returncode == 0, result.stderr[-4000:]
    return root


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@given(st.integers(1, 9), st.integers(0, 40))
def test_shares_cover_the_work_once_and_evenly(size, count):
    shares = [Workers(rank, size).share(range(count)) for rank in range(size)]
    assert sorted(item for share in shares for item in share) == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_records_are_the_same_for_any_number_of_workers(root):
    alone = stored_records(root / "one/evaluate")
    assert len(alone) == 5 + 5 + 2
    assert alone == stored_records(root / "two/evaluate")


@pytest.mark.parametrize("name", ["ordered", "paced"])
def test_two_workers_make_the_updates_of_one(name, root):
    """Without batch norm or dropout, only rounding may differ. The batch of 13 does not split evenly."""
    one, two = (root / each / "train" / name for each in ("one", "two"))
    torch.testing.assert_close(weights(one), weights(two), atol=1e-5, rtol=0)
    one, two = read_config(one), read_config(two)
    assert [point.loss for point in two.history] == pytest.approx([point.loss for point in one.history], abs=1e-4)
    assert [point.validation_accuracy for point in two.history] == [point.validation_accuracy for point in one.history]
    assert [check.omega for check in two.checks] == pytest.approx([check.omega for check in one.checks], abs=1e-4)
    assert (len(two.checks), two.settings["workers"]) == (2 * (name == "ordered"), 2)


def test_batch_norm_and_an_adversary_train_under_two_workers(root):
    one, two = (read_config(root / each / "train/hardened") for each in ("one", "two"))
    assert (two.key, two.history[-1].loss) == (one.key, pytest.approx(one.history[-1].loss, rel=0.3))


def test_a_study_is_the_same_for_any_number_of_workers(root):
    one, two = (next(root.glob(f"{each}/study/studies/*/measurements.csv")).read_text() for each in ("one", "two"))
    assert (one, len(list(root.glob("two/study/trained/*/config.json")))) == (two, 4)
    assert stored_records(root / "one/study") == stored_records(root / "two/study")


def test_one_process_finishes_an_evaluation_whose_worker_was_killed(root, tmp_path):
    assert launch(worker_script.__file__, "evaluate", tmp_path).returncode
    finished = {file: file.stat().st_mtime_ns for file in tmp_path.glob("evaluate/records/*.parquet")}
    assert 0 < len(finished) < 5
    assert launch(worker_script.__file__, "evaluate", tmp_path, workers=1).returncode == 0
    assert finished == {file: file.stat().st_mtime_ns for file in finished}
    assert stored_records(tmp_path / "evaluate") == stored_records(root / "one/evaluate")


def test_one_process_finishes_a_training_whose_worker_was_killed(root, tmp_path):
    assert launch(worker_script.__file__, "train", tmp_path).returncode
    assert any(tmp_path.glob("train/ordered/checkpoint*"))
    assert launch(worker_script.__file__, "train", tmp_path, workers=1).returncode == 0
    torch.testing.assert_close(weights(tmp_path / "train/ordered"), weights(root / "one/train/ordered"))


def test_the_command_prints_once(root, tmp_path):
    model = next(root.glob("one/study/trained/*"))
    options = ["--model", model, "--budget", "1", "--queries", "10", "--json", "--save-examples", "shown"]
    result = launch("-m", "robustbench_clo", "evaluate", *options)
    assert (result.returncode, [row["n"] for row in json.loads(result.stdout)]) == (0, [20]), result.stderr
    assert len(list(Path("shown").glob("*_clean.png"))) == 20


def test_a_program_under_torchrun_works_alone_unless_it_asks(monkeypatch, cnn, data):
    for name, value in (("WORLD_SIZE", "2"), ("RANK", "0")):
        monkeypatch.setenv(name, value)
    assert clo.evaluate(cnn, data, budget=1, queries=5).rows[0].n == 24


@pytest.mark.cuda
def test_two_workers_on_gpus_agree_with_one(tmp_path):
    write_data(tmp_path)
    result = launch(worker_script.__file__, "all", "two", gpu=True)
    assert result.returncode == 0, result.stderr[-4000:]
    for part in (worker_script.evaluate, worker_script.train):
        part(tmp_path / "one" / part.__name__)
    assert stored_records(tmp_path / "two/evaluate") == stored_records(tmp_path / "one/evaluate")
    for name in ("ordered", "paced"):
        one, two = (weights(tmp_path / each / "train" / name) for each in ("one", "two"))
        torch.testing.assert_close(one, two, atol=1e-4, rtol=0)
    assert read_config(tmp_path / "two/train/hardened").settings["device"] == "cuda"


LEAVING = """
import sys, torch, torch.distributed as dist, robustbench_clo as clo
dist.get_backend = lambda: "cpu:gloo,cuda:nccl"
destroy = dist.destroy_process_group
dist.destroy_process_group = lambda: (print("destroyed"), destroy())
dist.distributed_c10d._abort_process_group = lambda: (print("aborted"), destroy())
with clo.workers() as workers:
    workers.wait()
    if sys.argv[1] == "error" and workers.leads:
        sys.exit(0)
"""


def test_only_a_worker_that_leaves_in_the_middle_aborts_nccl():
    """With stand-ins. Its status is 0, so that torchrun lets the other one finish."""
    Path("leaving.py").write_text(LEAVING)
    assert sorted(re.findall("aborted|destroyed", launch("leaving.py", "error").stdout)) == ["aborted", "destroyed"]


@pytest.mark.cuda
def test_an_error_ends_workers_on_gpus_at_once():
    Path("failing.py").write_text(
        "import time, robustbench_clo as clo\n"
        "with clo.workers() as workers:\n"
        "    workers.wait()\n"
        "    time.sleep(600) if workers.leads else 1 / 0\n"
    )
    result = launch("failing.py", gpu=True)
    assert (result.returncode, "ZeroDivisionError" in result.stderr, "atexit" in result.stderr) == (1, True, False)
