"""The baseline defenses: what they cost, and what they keep under blind and adaptive attacks."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from common import Bench, Measurement, images_of, main, print_table, seconds

import robustbench_clo as clo
from robustbench_clo.chains import Chain
from robustbench_clo.models.defended import defend
from robustbench_clo.threats import threat_of

PAIRS = {"4": ("npixel", "sparse-rs"), "5x5": ("patch", "patch-rs")}
STANDARD = "standard:quick"


@dataclass(frozen=True)
class Baseline:
    defense: str | None
    budgets: tuple[str, ...]
    training: dict[str, Any] | None = None
    """Options of `train`, if it is trained."""
    network: str | None = None
    """In place of the ResNet-20."""
    race: dict[str, int] = field(default_factory=lambda: {"limit": 100, "queries": 200})
    scored: int = 100
    """Images under `standard`."""
    clean: int = 2000


def tuned(steps: int, **options: Any) -> dict[str, Any]:
    return {"steps": steps, "batch_size": 64, "validation": 0.004, **options}


LONG, SHORT = {"limit": 200, "queries": 1000}, {"limit": 40, "queries": 100}
BASELINES = {
    "none": Baseline(None, ("4", "5x5")),
    "median": Baseline("median", ("4",)),
    "pixel-repair": Baseline("pixel-repair", ("4",)),
    "denoiser": Baseline("denoiser", ("4",), {"limit": 10_000}),
    "adversarial-pixels": Baseline("adversarial", ("4",), tuned(1500), race=LONG),
    "lgs": Baseline("lgs", ("5x5",)),
    "watermarking": Baseline("watermarking", ("5x5",)),
    "jujutsu": Baseline("jujutsu", ("5x5",), {"limit": 1000}),
    "vax-a-net": Baseline("vax-a-net:10%", ("5x5",), tuned(1500)),
    "adversarial-patch": Baseline("adversarial:6x6", ("5x5",), tuned(1500), race=LONG),
    "bands-cnn": Baseline("band-smoothing", ("5x5",), tuned(3500, learning_rate=0.003), None, SHORT, 50, 500),
    "bands-vit": Baseline(
        "band-smoothing", ("5x5",), tuned(2000, size=128), "vit_tiny_patch16_224.augreg_in21k_ft_in1k", SHORT, 50, 500
    ),
    "patchcleanser": Baseline("patchcleanser", ("5x5",), {"validation": 0.001}, "small-cnn", SHORT, 100, 500),
}


def chosen(bench: Bench) -> dict[str, Baseline]:
    return {name: BASELINES[name] for name in bench.args.defenses}


def model_of(bench: Bench, name: str) -> dict[str, Any]:
    """The options of `evaluate` that name it. It is trained first if need be."""
    baseline, folder = BASELINES[name], bench.args.models / name
    if baseline.training is None:
        return {"model": bench.cifar.model, "defense": baseline.defense}
    if not (folder / "config.json").exists():
        options = {"defense": baseline.defense, "device": bench.args.device, **baseline.training}
        clo.train(baseline.network or bench.cifar.model, bench.cifar.dataset, folder, **options)
    return {"model": folder} if baseline.network else {"model": bench.cifar.model, "checkpoint": folder}


def scored(bench: Bench, name: str, attack: str, budget: str, blind: bool = False, **options: Any) -> Measurement:
    def measure() -> Measurement:
        given = model_of(bench, name) | {"dataset": bench.cifar.dataset, "out": bench.args.models / "results"} | options
        source = given.pop("source", bench.cifar.model) if blind else None
        report = clo.evaluate(attack=attack, budget=budget, source=source, device=bench.args.device, **given)
        row = report.rows[0]
        counts = {"n": row.n, "correct": row.n_correct, "robust": round(row.attack_acc * row.n)}
        return counts | {"certified": row.certified_acc and round(row.certified_acc * row.n), "flags": row.flags}

    named = " ".join(f"{key}={value}" for key, value in options.items() if key not in ("dataset", "checkpoint"))
    return bench.logged(f"{name} {attack} {budget}{' transferred' * blind} {named}".strip(), measure)


def beta(run: Measurement) -> str:
    return f"{100 * run['robust'] / run['correct']:.0f}"


def classifier(bench: Bench, name: str) -> torch.nn.Module:
    given = model_of(bench, name)
    model = defend(
        Chain.load(given.get("defense")), clo.load_model(given["model"], given.get("checkpoint")), (32, 32), None
    )
    return model.eval().to(bench.args.device)


def training(bench: Bench) -> None:
    for name in chosen(bench):
        model_of(bench, name)


def attacks(bench: Bench) -> None:
    rows = []
    for name, baseline in chosen(bench).items():
        for budget in baseline.budgets:
            blind = scored(bench, name, PAIRS[budget][0], budget, blind=True, limit=100, queries=50)
            race = [scored(bench, name, attack, budget, **baseline.race) for attack in PAIRS[budget]]
            standard = scored(bench, name, STANDARD, budget, limit=baseline.scored)
            kept = f"{standard['robust']} of {standard['n']}"
            rows.append([name, budget, *map(beta, [blind, *race, standard]), kept, standard["certified"] or ""])
    header = ["defense", "budget", "β transferred", "β ours", "β Sparse-RS", "β standard", "robust", "certified"]
    print_table("CIFAR-10", header, rows)


def universal(bench: Bench) -> None:
    names = ["none", "lgs", "watermarking", "jujutsu", "vax-a-net", "adversarial-patch"]
    runs = [scored(bench, name, "patch-universal:steps=500", "10%", blind=True, limit=300) for name in names]
    print_table("β under a universal 10% patch, trained on the undefended model", names, [list(map(beta, runs))])


def photos(bench: Bench) -> None:
    rows, options = [], {"model": "resnet18", "dataset": bench.imagenet.dataset, "limit": 30, "queries": 30}
    for name in ("none", "lgs", "watermarking"):
        blind = scored(bench, name, "patch", "5%", blind=True, source="resnet18", **options)
        rows.append([name, blind["correct"], beta(blind), beta(scored(bench, name, "patch", "5%", **options))])
    print_table("ResNet-18, 5%", ["defense", "correct", "β transferred", "β patch"], rows)


@torch.no_grad()
def costs(bench: Bench) -> None:
    def measure(name: str, count: int) -> Measurement:
        data, model, found = images_of(bench.cifar.dataset, count, "test"), classifier(bench, name), []
        batches = (data.images / 255).to(bench.args.device).split(64)
        model(batches[0][:8])
        taken = seconds(lambda: found.extend(model(batch).argmax(1).cpu() for batch in batches))
        hits = int((torch.cat(found) == data.labels).sum())
        return {"n": count, "clean": round(100 * hits / count, 1), "ms": round(1000 * taken / count, 2)}

    rows = [
        [name, *bench.logged(f"{name} cost", lambda name=name, each=each: measure(name, each.clean)).values()]
        for name, each in chosen(bench).items()
    ]
    print_table("Clean images", ["defense", "n", "accuracy", "ms an image"], rows)


@torch.no_grad()
def certification(bench: Bench) -> None:
    def measure() -> Measurement:
        data, model = images_of(bench.cifar.dataset, 32, "test"), classifier(bench, "patchcleanser").network
        images, labels, verdicts = (data.images / 255).to(bench.args.device), data.labels.to(bench.args.device), []

        def loop() -> None:
            hidden = (one | two for one in model.masks for two in model.masks)
            right = [model.network(images.masked_fill(mask, 0.5)).argmax(1) == labels for mask in hidden]
            verdicts.append(torch.stack(right).all(0))

        times = {
            "loop": seconds(loop),
            "ours": seconds(lambda: verdicts.append(model.certify(images, labels, threat_of("5x5", (32, 32))))),
        }
        return times | {"certified": int(verdicts[1].sum()), "same": torch.equal(*verdicts)}

    race = bench.logged("patchcleanser certification", measure)
    cells = [race["certified"], f"{race['loop'] / race['ours']:.1f}", race["same"]]
    print_table("PatchCleanser, 5×5, 32 images", ["certified", "times faster", "same verdicts"], [cells])


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=Path, default=Path("runs/baselines"), help="where trained models are kept")
    parser.add_argument("--defenses", nargs="+", choices=BASELINES, default=list(BASELINES))


if __name__ == "__main__":
    main(__doc__, training, attacks, universal, photos, costs, certification, options=options)
