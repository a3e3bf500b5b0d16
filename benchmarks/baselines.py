"""The baseline defenses: what they cost, and what they keep under blind and adaptive attacks."""

from functools import partial

import torch
from common import Bench, Measurement, images_of, main, print_table, seconds

import robustbench_clo as clo
from robustbench_clo.chains import Chain
from robustbench_clo.models.defended import defend
from robustbench_clo.threats import threat_of

FILTERS = {"median": "4", "pixel-repair": "4", "lgs": "5x5"}
PAIRS = {"4": ("npixel", "sparse-rs"), "5x5": ("patch", "patch-rs")}
PASSES = 200


def scored(bench: Bench, defense: str | None, attack: str, budget: str, **options: object) -> Measurement:
    def measure() -> Measurement:
        data = {"model": bench.cifar.model, "dataset": bench.cifar.dataset, "limit": 100, "queries": PASSES} | options
        row = clo.evaluate(attack=attack, defense=defense, budget=budget, device=bench.args.device, **data).rows[0]
        return {
            "n": row.n,
            "clean": row.clean_acc,
            "beta": row.beta,
            "certified": row.certified_acc,
            "flags": row.flags,
        }

    named = " ".join(f"{key}={value}" for key, value in options.items() if key != "dataset")
    return bench.logged(f"{defense} {attack} {budget} {named}".strip(), measure)


def defended(bench: Bench, defense: str | None) -> torch.nn.Module:
    model = clo.load_model(bench.cifar.model)
    return (defend(Chain.load(defense), model, (32, 32), None) if defense else model).eval().to(bench.args.device)


@torch.no_grad()
def cost(bench: Bench, defense: str | None, count: int) -> Measurement:
    def measure() -> Measurement:
        data, model, found = images_of(bench.cifar.dataset, count, "test"), defended(bench, defense), []
        batches = (data.images / 255).to(bench.args.device).split(64)
        taken = seconds(lambda: found.extend(model(batch).argmax(1).cpu() for batch in batches))
        return {"clean": int((torch.cat(found) == data.labels).sum()) / count, "ms": round(1000 * taken / count, 2)}

    return bench.logged(f"{defense} cost n={count}", measure)


def filters(bench: Bench) -> None:
    rows = [["none", "", *cost(bench, None, 2000).values(), *[""] * 4]]
    for defense, budget in FILTERS.items():
        runs = [scored(bench, defense, PAIRS[budget][0], budget, source="undefended", queries=50)]
        runs += [scored(bench, defense, attack, budget) for attack in (*PAIRS[budget], "standard")]
        rows.append([defense, budget, *cost(bench, defense, 2000).values(), *(f"{run['beta']:.0%}" for run in runs)])
    header = ["defense", "budget", "clean", "ms", "β transferred", "β ours", "β random search", "β standard"]
    print_table(f"100 images, {PASSES} passes", header, rows)


def photos(bench: Bench) -> None:
    options = {"model": "resnet18", "dataset": bench.imagenet.dataset, "limit": 20, "queries": 30}
    runs = {
        "none": scored(bench, None, "patch", "5%", **options),
        "lgs, transferred": scored(bench, "lgs", "patch", "5%", source="undefended", **options),
        "lgs": scored(bench, "lgs", "patch", "5%", **options),
    }
    print_table(
        "ResNet-18, 5%", ["defense", "clean", "β"], [[name, run["clean"], run["beta"]] for name, run in runs.items()]
    )


@torch.no_grad()
def _race(bench: Bench) -> Measurement:
    data, model, verdicts = images_of(bench.cifar.dataset, 32, "test"), defended(bench, "patchcleanser"), []
    images, labels = (data.images / 255).to(bench.args.device), data.labels.to(bench.args.device)

    def loop() -> None:
        hidden = (one | two for one in model.masks for two in model.masks)
        verdicts.append(
            torch.stack([model.network(images.masked_fill(mask, 0.5)).argmax(1) == labels for mask in hidden]).all(0)
        )

    times = {
        "loop": seconds(loop),
        "ours": seconds(lambda: verdicts.append(model.certify(images, labels, threat_of("5x5", (32, 32))))),
    }
    return times | {"certified": int(verdicts[1].sum()), "same": torch.equal(*verdicts)}


def patchcleanser(bench: Bench) -> None:
    race = bench.logged("patchcleanser certification", partial(_race, bench))
    blind = scored(bench, "patchcleanser", "patch", "5x5", source="undefended", queries=50)
    row = [
        *cost(bench, "patchcleanser", 200).values(),
        blind["beta"],
        blind["certified"],
        f"{race['loop'] / race['ours']:.1f}",
        race["same"],
    ]
    print_table(
        "PatchCleanser, 5×5", ["clean", "ms", "β transferred", "certified", "times faster", "same verdicts"], [row]
    )


if __name__ == "__main__":
    main(__doc__, filters, photos, patchcleanser)
