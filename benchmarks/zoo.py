"""Measures what the zoo's entries cost to train, and scores the stored ones on CIFAR-10's test split.

OMP_NUM_THREADS=1 python benchmarks/zoo.py --data DATA --log results/zoo-benchmark.json
"""

import math
import time
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory

from common import Bench, Measurement

import robustbench_clo as clo
from robustbench_clo.models.zoo_entries import ENTRIES, Entry
from robustbench_clo.training import schedule

TIMED_SECONDS, IMAGES = 3, 512


class Timed(Exception):
    pass


def cost(bench: Bench, entry: Entry) -> Measurement:
    """The processor time of a step. The first step is left out, since it sets up kernels and the optimiser."""
    ends = []

    def watch(stage: str, share: float) -> None:
        if stage == "Training":
            ends.append(time.process_time())
            if ends[-1] - ends[0] > TIMED_SECONDS:
                raise Timed

    options = {"dataset": bench.cifar.dataset, "limit": IMAGES, "precision": "float32", "device": "cpu"}
    with TemporaryDirectory() as out, suppress(Timed):
        clo.train(**entry.recipe, **options, out=out, progress=watch)
    return {"step_seconds": float(f"{(ends[-1] - ends[0]) / (len(ends) - 1):.2g}"), "steps": len(ends) - 1}


def figures(bench: Bench, name: str) -> Measurement:
    options = {"attack": "npixel-random", "queries": 1, "skip_certified": True, "tuned": False}
    rows = clo.evaluate(f"zoo:{name}", bench.cifar.dataset, budget=list(ENTRIES[name].certified), **options).rows
    certified = {str(row.budget): row.certified_acc for row in rows}
    return {"n": rows[0].n, "clean": rows[0].clean_acc, "certified": certified}


if __name__ == "__main__":
    bench, schedule.CHECKPOINT_SECONDS = Bench(__doc__, ["costs", "figures"]), math.inf
    for name, entry in ENTRIES.items():
        # A curriculum only orders the batches, so its steps cost what those of the entry without it cost.
        if "costs" in bench.args.only and "curriculum" not in entry.recipe:
            print(name, bench.logged(f"cost {name}", partial(cost, bench, entry)), flush=True)
        if "figures" in bench.args.only and entry.clean is not None:
            print(name, bench.logged(f"figures {name}", partial(figures, bench, name)), flush=True)
