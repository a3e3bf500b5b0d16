"""What `test_workers` runs alone and under torchrun. Each part writes into the folder that it is given."""

import os
import signal
import sys
from pathlib import Path

import torch
from toys import noise, small_cnn, tinted

import robustbench_clo as clo
from robustbench_clo.records.store import Store
from robustbench_clo.training import folders, schedule
from robustbench_clo.training.loop import Trainer

STUDY = {
    "seeds": 2,
    "defaults": {"model": "mlp", "dataset": "data", "train": {"steps": 4, "batch_size": 16}},
    "arm": [{"name": "plain"}, {"name": "twin"}, {"name": "sorted", "train": {"curriculum": "mi"}}],
    "evaluate": [{"attack": "npixel", "budget": 1, "queries": 10, "source": "arm:plain"}],
}


def evaluate(out):
    model, images = small_cnn(), noise(1100)
    data = images, model(images / 255).argmax(1)
    clo.evaluate(model, data, ["npixel", "npixel-random"], budget="1,2", queries=12, out=out)
    patches = {"budget": "2x2,3x3", "limit": 300, "out": out}
    return clo.evaluate(model, data, "patch-universal:steps=3", **patches)


def train(out):
    same = {"dataset": tinted(90), "steps": 8, "batch_size": 13, "precision": "float32", "optimizer": "sgd"}
    clo.train("mlp", out=out / "ordered", curriculum="mi:window=3,span=2,tolerance=-0.9,backups=l1", **same)
    clo.train("mlp", out=out / "paced", curriculum="mv", **same)
    hardened = same | {"dataset": tinted(90, side=32), "steps": 3}
    clo.train("tiny-cnn", out=out / "hardened", defense=["vax-a-net", "prosis3d:patch=16"], **hardened)


def study(out):
    return clo.study(STUDY, out)


def die_after(owner, name, calls):
    """This process is killed as it starts one more call."""
    original, count = getattr(owner, name), iter(range(calls))

    def mortal(*arguments):
        if next(count, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(owner, name, mortal)


if __name__ == "__main__":
    torch.set_num_threads(1)
    folders.history_figure = lambda *_: b""
    schedule.CHECKPOINT_SECONDS = 0
    task, out = sys.argv[1], Path(sys.argv[2])
    with clo.workers() as workers:
        if task == "all":
            for part in (evaluate, train, study):
                with clo.workers():
                    part(out / part.__name__)
        else:
            if workers.rank == 1:
                die_after(Store, "write_records", 1)
                die_after(Trainer, "step", 15)
            {"evaluate": evaluate, "train": train}[task](out / task)
