"""Certified accuracy of defenses that `certify` and `train --budget` choose. Every recipe resumes where it stopped."""

import argparse
import re
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import Bench, Measurement

import robustbench_clo as clo
from robustbench_clo.certification.report import CertifiedReport
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.models.early_vote import EarlyVote
from robustbench_clo.slicing.rules import RULES

VIT_S, ATTO = "vit_small_patch16_224.augreg_in21k_ft_in1k", "convnext_atto.d2_in1k"
BANDS = "volumizer:bands=3,masks=7,patch=5x5"
FINE_TUNING = {"learning_rate": 3e-4}
FROM_SCRATCH = {"batch_size": 256, "learning_rate": 0.2, "weight_decay": 5e-4}
SEARCHED = 200


@dataclass(frozen=True)
class Recipe:
    name: str
    model: str
    dataset: str
    budget: str
    train: dict[str, Any] | None = None
    """The options of `train`, or None for the model as it is."""
    certify: dict[str, Any] = field(default_factory=dict)


RECIPES = [
    Recipe("nips500-2-pixels", VIT_S, "nips500", "2"),
    Recipe("nips500-4-pixels", VIT_S, "nips500", "4", certify={"limit": 250}),
    Recipe("nips500-patch", VIT_S, "nips500", "32x32", certify={"limit": 100}),
    Recipe("flowers-pixels", ATTO, "flowers", "16", {"steps": 1200, "batch_size": 32, **FINE_TUNING}),
    Recipe("flowers-patch", ATTO, "flowers", "32x32", {"steps": 300, "batch_size": 16, **FINE_TUNING}),
    Recipe("cifar10-1-pixel", ATTO, "cifar10", "1", {"steps": 1500, "batch_size": 32, "size": 64, **FINE_TUNING}),
    Recipe("cifar10-16-pixels", "slice-cnn", "cifar10", "16", {"steps": 40_000, **FROM_SCRATCH}),
    Recipe("cifar10-patch-scratch", "slice-cnn", "cifar10", "5x5", {"defense": BANDS, "steps": 22_000, **FROM_SCRATCH}),
    Recipe("cifar10-patch-pretrained", ATTO, "cifar10", "5x5", {"steps": 3000, "batch_size": 64}, {"limit": 1000}),
]


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("runs/certificates"), help="folder for models and records")
    parser.add_argument("--grid8", type=Path, help="a CIFAR-10 model with volumizer:grid=8, in place of training one")


def trained(bench: Bench, recipe: Recipe) -> Measurement:
    data, folder = bench.args.data / recipe.dataset, bench.args.out / recipe.name
    choice = {"validation": 0.001} if "defense" in recipe.train else {"budget": recipe.budget}
    config = clo.train(recipe.model, data, folder, device=bench.args.device, **choice, **recipe.train)
    return {"defense": config.defense, "pretrained": config.settings["pretrained"], "seconds": config.seconds}


def report_of(bench: Bench, recipe: Recipe) -> CertifiedReport:
    args = bench.args
    # No ImageNet model trained on nips500, and the photos of imagenet500 are others.
    model, choose_on = (args.out / recipe.name, None) if recipe.train else (recipe.model, args.data / "imagenet500")
    return clo.certify(
        model,
        args.data / recipe.dataset,
        budget=recipe.budget,
        choose_on=choose_on,
        out=args.out / "records",
        device=args.device,
        progress=lambda stage, share: print(f"{recipe.name}: {stage} {share:.0%}", end="\r", flush=True),
        **recipe.certify,
    )


def certified(bench: Bench, recipe: Recipe) -> Measurement:
    """The CPU time covers this call only, so it is too low if the run resumed."""
    started = time.process_time()
    report = report_of(bench, recipe)
    rows = [{name: value for name, value in asdict(row).items() if name != "seconds_per_image"} for row in report.curve]
    return {"curve": rows, "cpu_seconds": time.process_time() - started}


def attack_narrowest(bench: Bench, model: Any, data: Path, budget: str, images: int) -> Measurement:
    """Run `standard` on the images whose certificate ends soonest above the budget. A success raises an error."""
    given = {"device": bench.args.device, "out": bench.args.out / "narrowest"}
    radius, by, _ = budget.partition("x")
    larger = [f"{each}x{each}" if by else each for each in range(int(radius), int(radius) + 4)]
    records = clo.certify(model, data, budget=larger, limit=SEARCHED, **given).records()
    proven = [record for record in records if record.certified]
    labels = {record.index: record.label for record in proven if record.budget == str(larger[0])}
    widths = Counter(record.index for record in proven)
    # Masks certify one budget only, so their narrowest images are those on which the mean probability is closest.
    margins = {record.index: float(np.diff(np.sort(record.clean_scores.ravel())[-2:])[0]) for record in proven}
    rows = sorted(sorted(labels, key=lambda row: (widths[row], margins[row]))[:images])
    # Class folders number the classes otherwise than the model, and a list of pairs takes the model's numbers.
    narrowest = [(picture, labels[at]) for at, (_, picture) in zip(rows, open_image_set(data).read(rows), strict=True)]
    (found,) = clo.evaluate(model, narrowest, "standard:quick", budget=larger[0], **given).rows
    return {"images": found.n, "certified": round(found.certified_acc * found.n), "robust": found.n_robust}


def under_rule(bench: Bench, rule: str) -> Measurement:
    """Certify one trained network under a voting rule."""
    data, folder = bench.cifar.dataset, bench.args.grid8 or bench.args.out / "grid8"
    if not bench.args.grid8:
        clo.train("slice-cnn", data, folder, defense="volumizer:grid=8", steps=5000, validation=0.005, **FROM_SCRATCH)
    voting = clo.load_model(folder).network
    model = EarlyVote(voting.partition, voting.network, rule, voting.network_size).eval()
    report = clo.certify(model, data, budget="1,4,8,16", device=bench.args.device)
    last = report.rows[-1]
    return {
        "n": last.n,
        "clean_acc": last.clean_acc,
        "certified_acc": {row.budget: row.certified_acc for row in report.rows},
        "median_radius": last.median_radius,
        "narrowest": attack_narrowest(bench, model, data, "16", 20),
    }


def main() -> None:
    bench = Bench(__doc__, ["certify", "attack", "rules"], options)
    for rule in RULES if "rules" in bench.args.only else ():
        print(rule, bench.logged(f"rules/{rule}", partial(under_rule, bench, rule)))
    for recipe in (each for each in RECIPES if re.search(bench.args.match, each.name)):
        if recipe.train and bench.args.only != ["rules"]:
            print(recipe.name, bench.logged(f"train/{recipe.name}", partial(trained, bench, recipe)))
        if "certify" in bench.args.only:
            for row in bench.logged(f"certify/{recipe.name}", partial(certified, bench, recipe))["curve"]:
                print(recipe.name, *(row[name] for name in ("defense", "budget", "n", "clean_acc", "certified_acc")))
        # One pass of a defended photo takes seconds, and so an attack takes hours.
        if "attack" in bench.args.only and recipe.dataset == "cifar10":
            attack = partial(attack_narrowest, bench, bench.args.out / recipe.name, bench.cifar.dataset, recipe.budget)
            print(
                recipe.name, bench.logged(f"attack/{recipe.name}", partial(attack, 5 if recipe.model == ATTO else 20))
            )


if __name__ == "__main__":
    main()
