"""Kills, full disks, damaged files, rivals for one folder and too little memory."""

import errno
import multiprocessing
import os
import random
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import safetensors.torch
import torch
from toys import Wrapped, noise, small_cnn, stored_records, tinted

import robustbench_clo as clo
from robustbench_clo.training import folders, schedule
from robustbench_clo.training.loop import Trainer

# Children start from a process that has imported everything and computed nothing.
CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["robustbench_clo.evaluation.api", "robustbench_clo.training.api", "pytest"])


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(folders, "history_figure", lambda *_: b"")
    monkeypatch.setattr(schedule, "CHECKPOINT_SECONDS", 0)


def evaluate(out, images=1200, **options):
    model, images = small_cnn(), noise(images)
    return clo.evaluate(model, (images, model(images / 255).argmax(1)), budget=1, queries=12, out=out, **options)


def train(out, **options):
    return clo.train("tiny-cnn", tinted(64), out, **{"steps": 60, "batch_size": 8, "curriculum": "mi"} | options)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def _child(work, out, options, working):
    torch.set_num_threads(1)
    folders.history_figure, schedule.CHECKPOINT_SECONDS = lambda *_: b"", 0
    try:
        work(
            out, device="cpu", progress=lambda stage, share: working.value or working.__setattr__("value", 1), **options
        )
    except clo.CloBenchError:
        os._exit(2)


def start(work, out, **options):
    working = CHILDREN.RawValue("b")
    child = CHILDREN.Process(target=_child, args=(work, out, options, working))
    child.start()
    while not working.value and child.is_alive():
        time.sleep(0.002)
    return child


def finish(*children):
    for child in children:
        child.join(120)
    return sorted(child.exitcode for child in children)


def killed_runs(work, root, kills):
    """After each kill at a random moment, the folder. One that gets finished all the same is followed by a new one."""
    child, started = start(work, root / "whole"), time.perf_counter()
    assert finish(child) == [0]
    seconds, moments, out = time.perf_counter() - started, random.Random(0), root / "0"
    while kills:
        child = start(work, out)
        child.join(moments.uniform(0, 0.7 * seconds))
        child.kill()
        if (status := finish(child)) == [0]:
            out = root / str(int(out.name) + 1)
        else:
            assert status == [-9]
            kills -= 1
            yield out
    assert finish(start(work, out)) == [0]


def test_25_kills_of_an_evaluation_lose_no_unit_and_show_no_wrong_number(tmp_path):
    finished = {}
    for out in killed_runs(evaluate, tmp_path, 25):
        assert finished == {file: file.stat().st_mtime_ns for file in finished}
        finished |= {file: file.stat().st_mtime_ns for file in out.glob("records/*.parquet")}
        with suppress(clo.CloBenchError):
            assert clo.leaderboard(out).rows[0]["attack_acc"] == clo.leaderboard("whole").rows[0]["attack_acc"]
    whole = stored_records(tmp_path / "whole")
    assert all(stored_records(out) == whole for out in tmp_path.glob("[0-9]*"))


def test_25_kills_of_a_training_lose_no_checkpoint_and_change_no_weight(tmp_path):
    reached = {}
    for out in killed_runs(train, tmp_path, 25):
        if not (out / "config.json").exists():
            logs = [safetensors.safe_open(file, "pt").metadata()["log"] for file in out.glob("checkpoint*")]
            step = max((schedule.RunLog.model_validate_json(log).step for log in logs), default=0)
            assert step >= reached.get(out, 0)
            reached[out] = step
    assert max(reached.values()) > 0
    assert {weights(out) for out in tmp_path.glob("[0-9]*")} == {weights("whole")}
    assert not list(tmp_path.glob("*/.*"))


@pytest.mark.parametrize(
    ("work", "result"),
    [
        (lambda out: evaluate(out, 300), stored_records),
        (lambda out: train(out, steps=2, curriculum=None), weights),
        (lambda out: clo.train(small_cnn(classes=3), tinted(32, side=12), out, defense="jujutsu"), weights),
    ],
    ids=["evaluate", "train", "fit"],
)
def test_a_disk_that_fills_at_any_write(work, result, monkeypatch, tmp_path):
    work(tmp_path / "whole")
    for room in count():
        left, out = iter(range(room)), tmp_path / str(room)

        def sync(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as full:
            full.setattr(os, "fsync", sync)
            try:
                work(out)
                break
            except clo.CloBenchError as error:
                message = str(error)
        assert "No space left" in message
        work(out)
        assert (result(out), list(out.rglob("*.tmp"))) == (result(tmp_path / "whole"), [])
    assert room >= 4


def truncate(file):
    file.write_bytes(file.read_bytes()[:-20])


@pytest.mark.parametrize("pattern", ["records/*", "evaluations/*"])
def test_a_truncated_result_is_refused_by_reports_and_made_again(pattern, tmp_path):
    rows, before = evaluate("out", 600).rows, stored_records(tmp_path / "out")
    truncate(next(Path("out").glob(pattern)))
    with pytest.raises(clo.CloBenchError, match="damaged"):
        clo.leaderboard("out")
    assert (evaluate("out", 600).rows[0].n_robust, stored_records(tmp_path / "out")) == (rows[0].n_robust, before)


def blank_the_end(file):
    file.write_bytes(file.read_bytes()[:-2000] + bytes(2000))


@pytest.mark.parametrize("damage", [truncate, blank_the_end])
def test_a_damaged_checkpoint_falls_back_on_the_one_before(damage):
    def interrupt(stage, share):
        if stage == "Training" and share >= 0.5:
            raise KeyboardInterrupt

    train("whole", steps=10)
    with pytest.raises(KeyboardInterrupt):
        train("m", steps=10, progress=interrupt)
    damage(Path("m/checkpoint.safetensors"))
    shares = []
    train("m", steps=10, progress=lambda stage, share: stage == "Training" and shares.append(share))
    assert (shares[0], weights("m")) == (0.5, weights("whole"))
    truncate(Path("m/model.safetensors"))
    with pytest.raises(clo.CloBenchError, match="cannot be loaded"):
        clo.load_model("m")


def test_two_evaluations_share_a_folder(tmp_path):
    jobs = [("both", 0), ("both", 0), ("both", 1), ("apart", 0)]
    assert finish(*(start(evaluate, tmp_path / out, seed=seed, images=900) for out, seed in jobs)) == [0] * 4
    both, apart = stored_records(tmp_path / "both"), stored_records(tmp_path / "apart")
    assert (len(both), {name: both[name] for name in apart}) == (8, apart)


def test_the_second_training_in_a_folder_waits_and_is_refused_unless_it_is_the_same(tmp_path):
    jobs = [("m", 0), ("m", 1), ("m", 0), ("apart", 0)]
    assert finish(*[start(train, tmp_path / out, seed=seed) for out, seed in jobs]) == [0, 0, 0, 2]
    assert weights("m") == weights("apart")


def cramped(model, most, tried):
    """On a device that holds so many images, or half as many with their gradients."""

    def call(inner, images):
        tried.append(len(images))
        if len(images) * (1 + images.requires_grad) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return inner(images)

    return Wrapped(call, model)


@pytest.mark.parametrize(
    ("attack", "budget"),
    [
        ("standard", 2),
        ("standard", "3x3"),
        ("spgd", 2),
        ("foolbox:L0FMN", 4),
        ("patch-universal:steps=3", "4x4"),
    ],
)
def test_running_out_of_memory_lowers_the_batch_and_goes_on(attack, budget, cnn, data):
    options, tried = {"budget": budget, "queries": 60, "limit": 20, "tuned": False}, []
    row = clo.evaluate(cramped(cnn, 10, tried), data, attack, **options, out="out").rows[0]
    roomy = clo.evaluate(cnn, data, attack, **options).rows[0]
    assert (max(tried) > 10, row.flags, row.n_correct) == (True, roomy.flags, roomy.n_correct)
    assert row.n_robust <= roomy.n_robust + 2
    assert not clo.verify("out", cramped(cnn, 10, []), data)[0].problems


def test_too_little_memory_for_one_image_is_an_error(cnn, data):
    with pytest.raises(clo.CloBenchError, match="out of memory"):
        clo.evaluate(cramped(cnn, 0, []), data)


def test_training_in_pieces_makes_the_same_updates(monkeypatch):
    def run(out):
        clo.train("mlp", tinted(90), out, steps=4, batch_size=27, optimizer="sgd", precision="float32")
        return safetensors.torch.load_file(f"{out}/model.safetensors")

    whole, build, tried = run("whole"), Trainer.__init__, []

    def limited(trainer, model, *arguments):
        model.register_forward_pre_hook(lambda _, inputs: cramped(torch.nn.Identity(), 7, tried)(*inputs))
        build(trainer, model, *arguments)

    monkeypatch.setattr(Trainer, "__init__", limited)
    torch.testing.assert_close(run("pieces"), whole, atol=1e-5, rtol=0)
    assert tried[:3] == [27, 9, 5]
