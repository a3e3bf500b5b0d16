"""How tight `standard` is: its accuracy beside the best known, behind every defense and for both threats.

The best known figure adds a plain search that knows the defense, and two long attacks: Sparse-RS, and five runs of
`standard` at twice its passes. These take the images that are nearest to breaking, until --nearest of them have held.
They leave out random and certified defenses, whose passes cost up to 40 times more.
The defaults suit two CPU cores. With a GPU, raise --images, --plain-passes and --nearest.
"""

import argparse
import multiprocessing
import re
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import preprocessors as filters
import torch
from common import Bench, Measurement, images_of, main, print_table
from masking import SEALED
from plain_search import PlainSearch
from torch import nn

import robustbench_clo as clo
from robustbench_clo.attacks.standard import PASSES
from robustbench_clo.studies.definition import read_study
from robustbench_clo.studies.planning import runs_of

STUDIES = [Path(__file__).parents[1] / "results" / f"{name}.toml" for name in ("baselines", "certified")]
LEVELS = {"standard:quick": PASSES["quick"], "standard": PASSES["normal"]}
GOALS = {"standard:quick": 3, "standard": 1}
"""How many points each level may lie above the best known accuracy."""
LONGEST_RUN = 10_000
"""More passes are split among copies of each image, which fill the batches."""


@dataclass(frozen=True)
class Case:
    name: str
    budget: int | str
    search: PlainSearch = field(default_factory=PlainSearch)
    """The plain search that suits the defense."""
    kept_aside: bool = False
    random: bool = False

    def __str__(self) -> str:
        return f"{self.name} at {self.budget}"


BLOCK = PlainSearch((2, 2), smooth=True)
CASES = [
    Case("none", 2),
    Case("sealed", 2),
    Case("sealed, scores only", 2),
    Case("median", 4, PlainSearch((1, 2))),
    Case("pixel-repair", 4, BLOCK),
    Case("denoiser", 4, PlainSearch(shift=0.3)),
    Case("adversarial, pixels", 4),
    Case("volumizer, grids", 4),
    Case("prosis2d", 1),
    Case("prosis3d", 1),
    Case("Jpeg", 2, PlainSearch(grey=True)),
    Case("BitDepth", 2),
    Case("Morphology", 4, BLOCK),
    Case("OutlierTest", 4, PlainSearch((2, 2), shift=0.7)),
    Case("ImpulseFilter", 2, PlainSearch(margin=0.09)),
    Case("RandomResizing", 4, PlainSearch((1, 2), smooth=True), random=True),
    Case("TotalVariation", 2, kept_aside=True),
    Case("RankClamp", 4, PlainSearch((1, 2), smooth=True), kept_aside=True),
    Case("PixelDeflection", 2, kept_aside=True, random=True),
    Case("none", "3x3"),
    Case("sealed", "3x3"),
    Case("sealed, scores only", "3x3"),
    Case("lgs", "3x3", PlainSearch(shift=0.6)),
    Case("watermarking", "3x3", PlainSearch(shift=0.6)),
    Case("jujutsu", "3x3"),
    Case("vax-a-net", "5x5"),
    Case("adversarial, patch", "5x5"),
    Case("bands, CNN", "5x5"),
    Case("patchcleanser", "5x5"),
    Case("EdgeBlanking", "4x4", PlainSearch(shift=0.35)),
    Case("ChromaTest", "3x3", PlainSearch(grey=True), kept_aside=True),
]


def classifier(args: argparse.Namespace, name: str) -> dict[str, Any]:
    """The options of `evaluate` that name it. A model that needs training is trained once, as in the study."""
    if name in SEALED:
        return {"model": SEALED[name](clo.load_model(args.cifar_model).to(args.device).requires_grad_(False))}
    if hasattr(filters, name):
        return {"model": nn.Sequential(getattr(filters, name)(), clo.load_model(args.cifar_model))}
    if name == "patchcleanser":  # the study's network takes a quarter of an hour to train
        return {"model": args.cifar_model, "defense": "patchcleanser:5x5"}
    if name.startswith("prosis"):
        folder, training = (
            args.runs / "trained" / name,
            {"defense": f"{name}:patch=16", "steps": 2000, "batch_size": 64},
        )
        clo.train("tiny-cnn", args.data / "cifar10", folder, device=args.device, **training)
        return {"model": folder}
    studies = (read_study(each, {"data": str(args.data), "resnet20": args.cifar_model}) for each in STUDIES)
    run = next(run for study in studies for run in runs_of(study, args.runs) if run.arm.name == name)
    if not run.arm.train:
        return {"model": run.arm.model, "defense": run.defenses}
    if clo.train(**run.training, out=run.folder, device=args.device).own_network:
        return {"model": run.arm.model, "checkpoint": run.folder}
    return {"model": run.folder}


@dataclass(frozen=True)
class Tightness:
    levels: dict[str, Measurement]
    after_plain_search: int
    best_known: int | None
    """How many images no attack broke, or None if the long attacks were left out."""


def tightness(bench: Bench, case: Case) -> Tightness:
    """The two levels on all images, and then each further attack on the images that are left."""
    args = bench.args
    data, model = images_of(bench.cifar.dataset, args.images, args.split), cache(lambda: classifier(args, case.name))

    def measure(attack: Any, queries: int, images: list[int], seed: int) -> Measurement:
        copies = -(-queries // LONGEST_RUN)
        images, options = images * copies, {"budget": case.budget, "queries": queries // copies, "device": args.device}
        dataset, out = (data.images[images], data.labels[images]), args.runs / "gauntlet"
        report = clo.evaluate(
            dataset=dataset, attack=attack, seed=seed, skip_certified=True, out=out, **model(), **options
        )
        records = sorted(report.records(), key=lambda record: np.diff(np.sort(record.attacked_scores))[-1])
        lost = {images[record.index] for record in records if not record.robust}
        return {
            "correct": report.rows[0].n_correct // copies,
            "robust": [each for each in dict.fromkeys(images[record.index] for record in records) if each not in lost],
            "certified": sorted({images[record.index] for record in records if record.certified}),
            "converged": report.rows[0].converged,
        }

    def holding(title: str, attack: Any, queries: int, images: list[int]) -> list[int]:
        if not images:
            return []
        name = f"{case}: {title}, {queries} passes on {args.split} images {images}"
        held = bench.logged(name, partial(measure, attack, queries, images, 1))["robust"]
        return [each for each in images if each in held]

    levels = {}
    for level, passes in LEVELS.items():
        name = f"{case}: {level}, {passes} passes on the first {args.images} {args.split} images"
        levels[level] = bench.logged(name, partial(measure, level, passes, list(range(args.images)), 0))
    certified = levels["standard"]["certified"]
    left = [each for each in levels["standard"]["robust"] if each in levels["standard:quick"]["robust"]]
    left = holding("plain search", case.search, args.plain_passes, [each for each in left if each not in certified])
    after_plain_search = len(certified) + len(left)
    if left and (certified or case.random):
        return Tightness(levels, after_plain_search, None)
    peer, held = "sparse-rs" if isinstance(case.budget, int) else "patch-rs", []
    while left and (wanted := args.nearest - len(held)):
        nearest, left = left[:wanted], left[wanted:]
        held += holding("standard", "standard", 10 * LEVELS["standard"], holding(peer, peer, 10_000, nearest))
    return Tightness(levels, after_plain_search, len(certified) + len(held) + len(left))


def gauntlet(bench: Bench) -> None:
    args = bench.args
    cases = [case for case in CASES if re.search(args.match, str(case))]
    threads = max(1, torch.get_num_threads() // args.workers)
    with multiprocessing.get_context("spawn").Pool(args.workers, torch.set_num_threads, (threads,)) as pool:
        found = pool.map(partial(tightness, bench), cases, chunksize=1)
    header = ["defense", "budget", "correct", *LEVELS, "and the plain search", "best known", "certified"]
    print_table(f"Robust images of {args.images}", header, list(map(_cells, cases, found, strict=True)))

    known, rows = [each for each in found if each.best_known is not None], []
    for level, goal in GOALS.items():
        gaps = np.array([100 * (len(each.levels[level]["robust"]) - each.best_known) / args.images for each in known])
        converged = np.array([each.levels[level]["converged"] for each in known], dtype=bool)
        counts = (gaps <= goal).sum(), converged.sum(), (gaps[converged] <= 2).sum()
        rows.append([level, f"{gaps.sum() / max(1, len(gaps)):.1f}", f"{gaps.max(initial=0):.1f}", goal, *counts])
    header = ["attack", "mean", "largest", "goal", "rows within it", "rows converged", "of those, within 2"]
    print_table(f"Points above the best known, over {len(known)} rows", header, rows)


def _cells(case: Case, found: Tightness) -> list[object]:
    standard = found.levels["standard"]
    return [
        f"{case.name}{' (kept aside)' * case.kept_aside}",
        case.budget,
        standard["correct"],
        *(f"{'≤' * (not run['converged'])}{len(run['robust'])}" for run in found.levels.values()),
        found.after_plain_search,
        "" if found.best_known is None else found.best_known,
        len(standard["certified"]) or "",
    ]


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="folder for trained models and records")
    parser.add_argument("--images", type=int, default=40, help="the first so many images")
    parser.add_argument("--split", default="test", help="`train` for work on the attacks, with a log of its own")
    parser.add_argument(
        "--plain-passes", type=int, default=2000, help="of the plain search, on every image that is left"
    )
    parser.add_argument("--nearest", type=int, default=1, help="the long attacks end once so many images have held")
    parser.add_argument("--workers", type=int, default=1, help="processes")


if __name__ == "__main__":
    main(__doc__, gauntlet, options=options)
