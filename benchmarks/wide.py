"""Every attack, defense, measure, curriculum, data form, model form and report, small and ten times that."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import fixtures
import loops
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
from common import Bench, Measurement, images_of, main, print_table, seconds
from exports import exported
from sklearn.neighbors import NearestNeighbors
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import robustbench_clo as clo
from robustbench_clo.hardness.images import image_features
from robustbench_clo.measures.names import HARDNESS_MEASURES, IMAGE_MEASURES
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.search.protocols import Traits, load_attack

MODELS = "vit_tiny_patch16_224", "convnext_atto", "mobilenetv3_large_100"
"""No attack was tuned on these. They take turns."""
FEATURES = "mobilenetv3_large_100"
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""A process starts with its parent's peak memory, so a small one launches the command."""
SCRATCH = TemporaryDirectory()
os.environ["TORCH_HOME"] = SCRATCH.name  # so that the cache which is emptied is our own


@dataclass(frozen=True)
class Case:
    name: str
    command: str
    small: int
    options: Callable[[int], dict[str, Any]]
    """For a size. The same go to the API and to the command line."""
    baseline_name: str
    baseline: Callable[[int, Any], float]
    """Seconds, for the size and what the API returned."""
    suffix: str = ""
    """Of --out."""
    has_command: bool = True
    """False if an option is a Python object."""


def arguments(options: dict[str, Any]) -> list[str]:
    return [
        str(word)
        for name, value in options.items()
        for word in ([value] if name == "folders" else [f"--{name.replace('_', '-')}", value])
    ]


def run_command(command: str, options: dict[str, Any], *launcher: str) -> str:
    start = [*launcher, sys.executable, "-m", "robustbench_clo", command, *arguments(options)]
    result = subprocess.run(start, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def fresh(suffix: str = "") -> Path:
    return Path(mkdtemp(dir=SCRATCH.name), f"out{suffix}")


def forget_scores() -> None:
    """Cached orders and hardness, which have one value an image. Features stay."""
    for file in Path(torch.hub.get_dir(), "robustbench-clo").glob("*.npy"):
        if np.load(file, mmap_mode="r").ndim == 1:
            file.unlink()


def report(bench: Bench, title: str, cases: Iterator[Case]) -> None:
    def measure(case: Case, size: int) -> Measurement:
        options, found = case.options(size), []
        forget_scores()
        api = seconds(lambda: found.append(getattr(clo, case.command)(**options, out=fresh(case.suffix))))
        forget_scores()
        run = partial(run_command, case.command, options | {"out": fresh(case.suffix)})
        command = round(seconds(run), 2) if case.has_command else None
        return {"api": round(api, 3), "command": command, "baseline": round(case.baseline(size, *found), 3)}

    rows = []
    for case in cases:
        for size in (case.small, 10 * case.small) if re.search(bench.args.match, case.name) else ():
            getattr(clo, case.command)  # the API's time leaves out its import
            run = bench.logged(f"{title}: {case.name}, {size}", partial(measure, case, size))
            rows.append([case.name, size, *run.values(), f"{run['api'] / run['baseline']:.1f}", case.baseline_name])
    print_table(f"{title}, seconds", ["case", "size", "API", "command", "baseline", "API ÷ baseline", "it is"], rows)


def timed(command: str, options: Callable[[int], dict[str, Any]]) -> Callable[[int, Any], float]:
    once = cache(lambda size: seconds(lambda: getattr(clo, command)(**options(size), out=fresh())))
    return lambda size, found: once(size)


@cache
def plain_pass(model: str, device: str) -> float:
    network, images = clo.load_model(model).to(device), torch.rand(16, 3, 224, 224, device=device)
    with torch.no_grad():
        return min(seconds(lambda: network(images).cpu()) for _ in range(3)) / len(images)


def on_photos(bench: Bench, model: str, limit: int, **options: Any) -> dict[str, Any]:
    return {"model": model, "dataset": bench.imagenet.dataset, "limit": limit, "device": bench.args.device} | options


def on_cifar(bench: Bench, steps: int, **options: Any) -> dict[str, Any]:
    sizes = {"limit": 1000, "steps": steps, "batch_size": 32, "device": bench.args.device}
    return {"model": "tiny-cnn", "dataset": bench.cifar.dataset} | sizes | options


def attacks(bench: Bench) -> None:
    spelt = {
        "art": "art:PixelAttack",
        "foolbox": "foolbox:L0FMN",
        "npixel-de": "npixel-de:population=10",
        "patch-universal": "patch-universal:steps=5",
        "sticker": f"sticker:{bench.args.data / 'stickers'}",
    }

    def cases() -> Iterator[Case]:
        for name, model in zip(clo.available("attacks"), cycle(MODELS), strict=False):
            attack = spelt.get(name, name)
            budget = 4 if "pixels" in Traits.of(load_attack(attack).instance).threats else "1%"

            def passes(size: int, found: Any, model: str = model) -> float:
                return (size + found.rows[0].passes) * plain_pass(model, bench.args.device)

            options = partial(on_photos, bench, model, attack=attack, budget=budget, queries=20)
            yield Case(f"{name}, {model}", "evaluate", 2, options, "as many plain passes", passes)

    report(bench, "Attacks", cases())


def defenses(bench: Bench) -> None:
    def cases() -> Iterator[Case]:
        trial = {"attack": "patch", "budget": "1%", "queries": 4}
        bare = {model: timed("evaluate", partial(on_photos, bench, model, **trial)) for model in MODELS}
        plain = timed("train", partial(on_cifar, bench))
        # The newest goes last, so that the others keep their models and stay comparable with earlier logs.
        names = sorted(clo.available("defenses"), key=lambda name: name == "covering")
        for name, model in zip(names, cycle(MODELS), strict=False):
            if Chain.load(name).needs_training:
                options = partial(on_cifar, bench, defense="denoiser:steps=100" if name == "denoiser" else name)
                yield Case(f"{name}, tiny-cnn", "train", 10, options, "no defense", plain)
            else:
                model = MODELS[2] if Chain.load(name).slices else model  # a ViT takes no slices
                options = partial(on_photos, bench, model, **trial, defense=name)
                yield Case(f"{name}, {model}", "evaluate", 1, options, "no defense", bare[model])

    report(bench, "Defenses", cases())


def measures(bench: Bench) -> None:
    def options(measure: str, limit: int) -> dict[str, Any]:
        return {"dataset": bench.cifar.dataset, "measure": measure, "limit": limit, "device": bench.args.device}

    def loop(name: str, size: int, found: Any) -> float:
        def work() -> None:
            arrays = images_of(bench.cifar.dataset, size).images.permute(0, 2, 3, 1).numpy()
            list(map(loops.against(name, arrays[0]), arrays[1:]))

        return seconds(work)

    def hard(name: str, limit: int) -> dict[str, Any]:
        features(limit)
        return options(f"{name}:features={FEATURES}", limit)

    @cache
    def features(size: int) -> torch.Tensor:
        return image_features(images_of(bench.cifar.dataset, size).images, FEATURES, bench.args.device)

    def neighbours(size: int, found: Any) -> float:
        return seconds(NearestNeighbors(n_neighbors=10, metric="manhattan").fit(features(size)).kneighbors)

    def cases() -> Iterator[Case]:
        for name in IMAGE_MEASURES:
            peer = name if name in loops.NAMES else "l1" if name == "max-norm" else "mi"
            yield Case(name, "inspect", 500, partial(options, name), f"a loop of {peer}", partial(loop, peer))
        for name in HARDNESS_MEASURES:
            yield Case(name, "inspect", 100, partial(hard, name), "scikit-learn's neighbours", neighbours)

    report(bench, "Measures", cases())


def curricula(bench: Bench) -> None:
    shuffled = timed("train", partial(on_cifar, bench))
    names = "mi", "mi:checks=0", "mi:checks=0,order=chain", "mi:checks=0,scope=dataset", "random", "mv"
    options = {name: partial(on_cifar, bench, curriculum=name) for name in names}
    report(bench, "Curricula", (Case(name, "train", 20, options[name], "shuffling", shuffled) for name in names))


def blind(bench: Bench, dataset: Any, **options: Any) -> dict[str, Any]:
    """An evaluation that is mostly reading."""
    model = fixtures.quick_model(Path(SCRATCH.name), bench.cifar.dataset)
    return {"model": model, "dataset": dataset, "attack": "npixel-random", "budget": 1, "device": "cpu"} | options


def loaders(bench: Bench) -> None:
    root, cifar = Path(SCRATCH.name), bench.cifar.dataset
    folder, arrays = partial(fixtures.image_folder, root, cifar), partial(fixtures.arrays, root, cifar)
    files = {
        "folder": folder,
        "CSV": lambda size: folder(size) / "labels.csv",
        "parquet": lambda size: cifar,
        "npz": partial(fixtures.npz_file, root, cifar),
        "save_to_disk": partial(fixtures.saved_dataset, root, cifar),
    }
    objects = {
        "arrays": arrays,
        "DataLoader": lambda size: DataLoader(ImageFolder(folder(size), ToTensor()), 64, shuffle=True),
        "DataFrame": lambda size: pd.DataFrame(ImageFolder(folder(size)).samples, columns=["path", "label"]),
    }

    def torchvision(size: int, found: Any) -> float:
        return seconds(lambda: [label for _, label in ImageFolder(folder(size))])

    def options(make: Callable[[int], Any], size: int) -> dict[str, Any]:
        return blind(bench, make(size), limit=size)

    def cases() -> Iterator[Case]:
        for name, make in (files | objects).items():
            baseline = "one pass of ImageFolder", torchvision
            yield Case(name, "evaluate", 500, partial(options, make), *baseline, has_command=name in files)

    report(bench, "Loaders", cases())


def models(bench: Bench) -> None:
    """One ResNet-18 in each form, and transformers' ResNet-50, against the timm model of the same architecture."""
    root, trial = Path(SCRATCH.name), {"attack": "npixel", "budget": 4, "queries": 20}
    forms: dict[str, Callable[[], dict[str, Any]]] = {
        "checkpoint": lambda: {"model": "resnet18", "checkpoint": fixtures.checkpoint(root, "resnet18")},
        "torchvision": lambda: {"model": "torchvision:resnet18", "checkpoint": fixtures.checkpoint(root, "resnet18")},
        "onnx": cache(lambda: {"model": exported("resnet18", 224, "onnx", root)}),
        "pt2": cache(lambda: {"model": exported("resnet18", 224, "pt2", root)}),
        "transformers": lambda: {"model": "transformers:microsoft/resnet-50"},
    }
    timm = {name: timed("evaluate", partial(on_photos, bench, name, **trial)) for name in ("resnet18", "resnet50")}

    def options(form: str, size: int) -> dict[str, Any]:
        return on_photos(bench, limit=size, **trial, **forms[form]())

    def cases() -> Iterator[Case]:
        for form in forms:
            name = "resnet50" if form == "transformers" else "resnet18"
            yield Case(form, "evaluate", 2, partial(options, form), f"timm's {name}", timm[name])

    report(bench, "Models", cases())


def reports(bench: Bench) -> None:
    """Each run has 100 CIFAR-10 images and five budgets."""
    runs = partial(fixtures.many_runs, Path(SCRATCH.name), bench.cifar.dataset)

    def reading(size: int, found: Any) -> float:
        return seconds(lambda: [len(pq.read_table(file)) for file in runs(size).glob("records/*")])

    def options(size: int) -> dict[str, Any]:
        return {"folders": runs(size)}

    formats = ".csv", ".md", ".tex", ".html"
    cases = (Case(each, "leaderboard", 100, options, "reading the records", reading, each) for each in formats)
    report(bench, "Leaderboard", cases)


def memory(bench: Bench) -> None:
    def peak(size: int) -> Measurement:
        folder = fixtures.image_folder(Path(SCRATCH.name), bench.cifar.dataset, size)
        printed = run_command("evaluate", blind(bench, folder, out=fresh()), sys.executable, "-c", PEAK)
        return {"megabytes": int(printed.split()[-1]) // 1024}

    rows = [[size, bench.logged(f"Memory: {size}", partial(peak, size))["megabytes"]] for size in (5000, 50_000)]
    print_table("Peak memory of `evaluate` on a folder", ["images", "MB"], rows)


if __name__ == "__main__":
    main(__doc__, attacks, defenses, measures, curricula, loaders, models, reports, memory)
