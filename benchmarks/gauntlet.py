"""How tight `standard` is: its accuracy beside the best known, behind every defense and for both threats.

The best known figure joins `standard` at ten times its effort, Sparse-RS, and a plain search that knows the defense.
"""

import argparse
import multiprocessing
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import preprocessors as filters
import torch
from common import Bench, Measurement, images_of, main, print_table
from masking import SEALED
from plain_search import PlainSearch
from torch import nn

import robustbench_clo as clo
from robustbench_clo.studies.definition import read_study
from robustbench_clo.studies.planning import runs_of

STUDY = Path(__file__).parents[1] / "results" / "baselines.toml"
LEVELS = "standard:quick", "standard"
STANDARD_PASSES = 5000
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
    if name.startswith("prosis"):
        folder, training = (
            args.runs / "trained" / name,
            {"defense": f"{name}:patch=16", "steps": 2000, "batch_size": 64},
        )
        clo.train("tiny-cnn", args.data / "cifar10", folder, device=args.device, **training)
        return {"model": folder}
    study = read_study(STUDY, {"data": str(args.data), "resnet20": args.cifar_model})
    run = next(run for run in runs_of(study, args.runs) if run.arm.name == name)
    if not run.arm.train:
        return {"model": run.arm.model, "defense": run.defenses}
    if clo.train(**run.training, out=run.folder, device=args.device).own_network:
        return {"model": run.arm.model, "checkpoint": run.folder}
    return {"model": run.folder}


def attack(bench: Bench, case: Case) -> list[Measurement]:
    """The two levels on all images, and then each stronger attack on the images that are left."""
    args, named = bench.args, {}
    data = images_of(bench.cifar.dataset, args.images, args.split)

    def measure(attack: Any, queries: int | None, rows: list[int], seed: int) -> Measurement:
        if not named:
            named.update(classifier(args, case.name))
        options = {"budget": case.budget, "seed": seed, "device": args.device}
        copies = -(-(queries or 1) // LONGEST_RUN)
        options["queries"], rows = queries and queries // copies, rows * copies
        images = data.images[rows], data.labels[rows]
        report = clo.evaluate(
            dataset=images, attack=attack, skip_certified=True, out=args.runs / "gauntlet", **named, **options
        )
        records = list(report.records())
        return {
            "correct": report.rows[0].n_correct // copies,
            "robust": sorted(set(rows) - {rows[record.index] for record in records if not record.robust}),
            "certified": sorted({rows[record.index] for record in records if record.certified}),
            "converged": report.rows[0].converged,
        }

    def logged(title: str, *arguments: Any) -> Measurement:
        return bench.logged(f"{case}, {args.images} images: {title}", partial(measure, *arguments))

    runs = [logged(level, level, None, list(range(args.images)), 0) for level in LEVELS]
    peer = "sparse-rs" if isinstance(case.budget, int) else "patch-rs"
    for title, search, share in (("plain search", case.search, 0.4), (peer, peer, 0.2), ("standard", "standard", 1)):
        queries, left = int(share * args.effort * STANDARD_PASSES), sorted(_survivors(runs) - set(runs[0]["certified"]))
        run = logged(f"{title}, {queries} passes", search, queries, left, 1) if left else {"robust": []}
        runs.append({"robust": [*run["robust"], *runs[0]["certified"]]})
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
        rows.append(
            [f"{case.name}{' (kept aside)' * case.kept_aside}", case.budget, runs[0]["correct"], *levels, *left]
        )
    header = ["defense", "budget", "clean", *LEVELS, "and the plain search", "and Sparse-RS", "best known"]
    print_table(f"Robust images of {args.images}", header, rows)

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
    parser.add_argument("--images", type=int, default=100, help="the first so many images")
    parser.add_argument("--split", default="test", help="`train` for work on the attacks, with a log of its own")
    parser.add_argument("--effort", type=float, default=10, help="of the best known figure, in times `standard`'s")
    parser.add_argument("--workers", type=int, default=1, help="processes")


if __name__ == "__main__":
    main(__doc__, gauntlet, options=options)
