"""How tight `standard` is: its accuracy beside the best known, behind every defense and for both threats.

The best known figure joins a plain search that knows the defense, Sparse-RS, and `standard` with ten times its passes.
The last two attack only the images that are nearest to breaking. They leave out the certified defenses, whose passes
cost up to 40 times more, and whose certificate already bounds what any attack can gain.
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
LONGEST_RUN = 10_000
"""More passes are split among copies of each image, which fill the batches."""


@dataclass(frozen=True)
class Case:
    name: str
    budget: int | str
    search: PlainSearch = field(default_factory=PlainSearch)
    """The plain search that suits the defense."""
    kept_aside: bool = False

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
    Case("RandomResizing", 4, PlainSearch((1, 2), smooth=True)),
    Case("TotalVariation", 2, kept_aside=True),
    Case("RankClamp", 4, PlainSearch((1, 2), smooth=True), kept_aside=True),
    Case("PixelDeflection", 2, kept_aside=True),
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


def attack(bench: Bench, case: Case) -> list[Measurement]:
    """The two levels on all images, and then each further attack on the images that are left."""
    args = bench.args
    data, named = images_of(bench.cifar.dataset, args.images, args.split), cache(lambda: classifier(args, case.name))

    def measure(attack: Any, queries: int, rows: list[int], seed: int) -> Measurement:
        copies = -(-queries // LONGEST_RUN)
        rows, options = rows * copies, {"budget": case.budget, "queries": queries // copies, "device": args.device}
        images, out = (data.images[rows], data.labels[rows]), args.runs / "gauntlet"
        report = clo.evaluate(
            dataset=images, attack=attack, seed=seed, skip_certified=True, out=out, **named(), **options
        )
        records = sorted(report.records(), key=lambda record: np.diff(np.sort(record.attacked_scores))[-1])
        lost = {rows[record.index] for record in records if not record.robust}
        return {
            "correct": report.rows[0].n_correct // copies,
            "robust": [row for row in dict.fromkeys(rows[record.index] for record in records) if row not in lost],
            "certified": sorted({rows[record.index] for record in records if record.certified}),
            "converged": report.rows[0].converged,
        }

    def logged(title: str, attack: Any, queries: int, rows: list[int], seed: int) -> Measurement:
        name = f"{case}: {title}, {queries} passes on {len(rows)} of {args.images} {args.split} images"
        name += f", after {args.plain_passes} plain passes" * (queries >= LONGEST_RUN)  # which decide the rows
        return bench.logged(name, partial(measure, attack, queries, rows, seed))

    runs = [logged(level, level, passes, list(range(args.images)), 0) for level, passes in LEVELS.items()]
    peer = "sparse-rs" if isinstance(case.budget, int) else "patch-rs"
    nearest = 0 if runs[1]["certified"] else args.nearest
    for title, search, queries, most in (
        ("plain search", case.search, args.plain_passes, None),
        (peer, peer, 10_000, nearest),
        ("standard", "standard", 10 * LEVELS["standard"], nearest),
    ):
        left = _survivors(runs)
        rows = [row for row in runs[1]["robust"] if row in left and row not in runs[1]["certified"]][:most]
        held = logged(title, search, queries, rows, 1)["robust"] if rows else []
        runs.append({"robust": left - set(rows) | set(held)})
    return runs


def _survivors(runs: list[Measurement]) -> set[int]:
    return set.intersection(*(set(run["robust"]) for run in runs))


def gauntlet(bench: Bench) -> None:
    args = bench.args
    cases = [case for case in CASES if re.search(args.match, str(case))]
    threads = max(1, torch.get_num_threads() // args.workers)
    with multiprocessing.get_context("spawn").Pool(args.workers, torch.set_num_threads, (threads,)) as pool:
        found = pool.map(partial(attack, bench), cases, chunksize=1)
    rows = []
    for case, runs in zip(cases, found, strict=True):
        levels = [f"{'≤' * (not run['converged'])}{len(run['robust'])}" for run in runs[:2]]
        left = [len(_survivors(runs[:count])) for count in (3, 4, 5)]
        name, certified = f"{case.name}{' (kept aside)' * case.kept_aside}", len(runs[1]["certified"]) or ""
        rows.append([name, case.budget, runs[0]["correct"], *levels, *left, certified])
    header = ["defense", "budget", "clean", *LEVELS, "and the plain search", "and Sparse-RS", "best known"]
    print_table(f"Robust images of {args.images}", [*header, "certified"], rows)

    gaps = torch.tensor([[len(run["robust"]) - len(_survivors(runs)) for run in runs[:2]] for runs in found])
    points, converged = (
        100 * gaps / args.images,
        torch.tensor([[run["converged"] for run in runs[:2]] for runs in found]),
    )
    rows = [
        [
            level,
            f"{gap.mean():.1f}",
            f"{gap.max():.1f}",
            int((gap <= goal).sum()),
            int(said.sum()),
            int((gap[said] <= 2).sum()),
        ]
        for level, goal, gap, said in zip(LEVELS, (3, 1), points.T, converged.T, strict=True)
    ]
    header = ["attack", "mean", "largest", "rows within 3 or 1", "rows converged", "of those, within 2"]
    print_table(f"Points above the best known, over {len(cases)} rows", header, rows)


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="folder for trained models and records")
    parser.add_argument("--images", type=int, default=40, help="the first so many images")
    parser.add_argument("--split", default="test", help="`train` for work on the attacks, with a log of its own")
    parser.add_argument(
        "--plain-passes", type=int, default=2000, help="of the plain search, on every image that is left"
    )
    parser.add_argument("--nearest", type=int, default=1, help="so many images, by their margins, get the long attacks")
    parser.add_argument("--workers", type=int, default=1, help="processes")


if __name__ == "__main__":
    main(__doc__, gauntlet, options=options)
