"""PROSIS's ordering, the cost of 3D counterparts, and certified volumizers on CIFAR-10."""

import argparse
from functools import partial
from pathlib import Path

import loops
import numpy as np
import torch
from common import Bench, Measurement, images_of, main, print_table, seconds
from torch.utils.flop_counter import FlopCounterMode

import robustbench_clo as clo
from robustbench_clo.measures.images import BY_NAME
from robustbench_clo.models.counterparts import TESTED, untrained
from robustbench_clo.models.folder import read_config

MODELS = {
    "grid12": ("volumizer:grid=3x4", 14_000, "1,2,4"),
    "grid64": ("volumizer:grid=8", 5000, "1,4,8,16"),
    "bands3": ("volumizer:bands=3", 23_000, "2x2,3x3,5x5"),
}
"""The defense, its training steps, and the budgets. The last budget is the one that is attacked."""
RECIPE = {"batch_size": 256, "learning_rate": 0.2, "weight_decay": 5e-4, "validation": 0.005}
NARROWEST = 200


def ordering(bench: Bench) -> None:
    images = images_of(bench.cifar.dataset, 256).images

    def by_loop(name: str, image: np.ndarray) -> np.ndarray:
        patches = [image[y : y + 8, x : x + 8].copy() for y in range(0, 32, 8) for x in range(0, 32, 8)]
        values = list(map(loops.against("entropy", patches[0]), patches))
        if name != "entropy":
            values = list(map(loops.against(name, patches[np.argmin(values)]), patches))
        order = np.argsort(np.array(values) * (-1 if BY_NAME[name].high_is_similar else 1), stable=True)
        return np.stack([patches[rank] for rank in order])

    def both(name: str) -> Measurement:
        with np.errstate(divide="ignore"):  # the reference's PSNR against itself
            loop = seconds(lambda: [by_loop(name, image) for image in images.permute(0, 2, 3, 1).numpy()])
        return {"loop": loop, "ours": min(seconds(partial(clo.Prosis(8, name), images)) for _ in range(3))}

    runs = {name: bench.logged(f"ordering {name}", partial(both, name)) for name in loops.NAMES}
    rows = [
        [name, *(f"{1000 * run[way]:.1f}" for way in run), f"{run['loop'] / run['ours']:.0f}"]
        for name, run in runs.items()
    ]
    print_table("256 CIFAR images as 16 patches", ["measure", "loop, ms", "ours, ms", "times"], rows)


@torch.no_grad()
def conversion(bench: Bench) -> None:
    def costs(name: str) -> Measurement:
        network, ratios = untrained(name).eval().to(bench.args.device, memory_format=torch.channels_last), {}
        for side, volumes in ((8, 4), (56, 1)):
            slices = torch.rand(16 * volumes, 3, side, side, device=bench.args.device)
            slices, per_operation = slices.contiguous(memory_format=torch.channels_last), []
            for depth in (1, 3):
                converted = clo.to_3d(network, (side, side), 16, depth)
                with FlopCounterMode(display=False) as counter:
                    converted(slices)
                fastest = min(seconds(lambda model=converted, batch=slices: model(batch).cpu()) for _ in range(3))
                per_operation.append(fastest / counter.get_total_flops())
            ratios[str(side)] = round(per_operation[1] / per_operation[0], 2)
        return ratios

    rows = [[name, *bench.logged(f"conversion {name}", partial(costs, name)).values()] for name in TESTED]
    print_table("3D time over what its arithmetic predicts from 2D", ["network", "8×8", "56×56"], rows)


def certified(bench: Bench) -> None:
    for name, (defense, steps, budgets) in MODELS.items():
        if name in bench.args.models:
            run = bench.logged(f"certified {name}", partial(_certify, bench, name, defense, steps, budgets))
            attack = bench.logged(f"attacked {name}", partial(_attack, bench, name, run["narrowest"], budgets))
            rows = [[budget, f"{run['clean']:.2%}", f"{share:.2%}"] for budget, share in run["certified"].items()]
            print_table(f"{defense}, {run['training'] / 60:.1f} minutes", ["budget", "clean", "certified"], rows)
            print(f"{attack['attack']} broke {attack['broken']} of {attack['n']} at {attack['budget']}.")


def _certify(bench: Bench, name: str, defense: str, steps: int, budgets: str) -> Measurement:
    folder, device = Path("runs", name), bench.args.device
    if not (folder / "config.json").exists():
        clo.train("slice-cnn", bench.cifar.dataset, folder, defense=defense, steps=steps, device=device, **RECIPE)
    # The certificate needs no attack, so the cheapest is named, and given only the images without one.
    attack = "patch-rs" if "x" in budgets else "npixel-random"
    options = {"budget": budgets, "queries": 1, "skip_certified": True, "tuned": False, "device": device}
    report = clo.evaluate(folder, bench.cifar.dataset, attack, **options)
    proven = [record for record in report.records() if record.certified and record.budget == budgets.split(",")[-1]]
    proven.sort(key=lambda record: np.diff(np.sort(record.clean_scores))[-1])
    return {
        "training": round(read_config(folder).seconds),
        "n": report.rows[0].n,
        "clean": report.rows[0].clean_acc,
        "certified": {row.budget: row.certified_acc for row in report.rows},
        "narrowest": sorted(record.index for record in proven[:NARROWEST]),
    }


def _attack(bench: Bench, name: str, rows: list[int], budgets: str) -> Measurement:
    """A success would stop the run."""
    data, attack = images_of(bench.cifar.dataset, 10_000, "test"), f"standard:{bench.args.effort}"
    model, chosen = clo.load_model(Path("runs", name)), (data.images[rows], data.labels[rows])
    row = clo.evaluate(model, chosen, attack, budget=budgets.split(",")[-1], device=bench.args.device).rows[0]
    found = {"attack": attack, "budget": row.budget, "n": row.n, "broken": row.n - row.n_robust}
    return found | {"certified": row.certified_acc, "passes": row.passes, "seconds": round(row.seconds)}


def queries(bench: Bench) -> None:
    data = images_of(bench.cifar.dataset, 64, "test")

    def both(name: str, budget: str) -> Measurement:
        model, costs = clo.load_model(Path("runs", name)), {}
        images = data.images, model(data.images / 255).argmax(1)
        for way, passes in (("recalled", 150), ("whole", 30)):
            model.network.independent = way == "recalled"
            row = clo.evaluate(model, images, budget=budget, queries=passes, device=bench.args.device).rows[0]
            costs[way] = round(1000 * row.seconds / row.passes, 2)
        return costs

    budgets = {name: MODELS[name][2].split(",")[-1] for name in bench.args.models}
    rows = [[*each, *bench.logged(f"queries {each[0]}", partial(both, *each)).values()] for each in budgets.items()]
    print_table("Milliseconds a pass, with the search", ["model", "budget", "changed slices", "all slices"], rows)


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--effort", choices=("quick", "normal", "thorough"), default="normal")


if __name__ == "__main__":
    main(__doc__, ordering, conversion, certified, queries, options=options)
