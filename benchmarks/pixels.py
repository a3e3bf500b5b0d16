"""Pixel attacks side by side: known answers, strength at equal passes, time to the baseline's success, and effort."""

from collections import Counter
from dataclasses import replace
from functools import partial

import peers
import torch
from common import Bench, Measurement, Setting, count, main, print_races, print_table
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

import robustbench_clo as clo
from robustbench_clo.attacks.sparse_rs import SparseRS
from robustbench_clo.data.catalog import open_image_set

BUDGETS = (1, 2, 4, 8, 16)
PASSES = 1000
BLOCK = 100
"""Other libraries and the exhaustive search run on blocks of rows, so that a longer run extends a shorter one."""
LADDER = (20, 30, 50, 70, 100, 150, 200, 250, 300, 400, 500, 700, 1000)
PHOTO_LADDER = (12, 25, 35, 50, 70, 100, 200, 500, 1000)
AUTHORS_SPARSE_RS = {1: 26, 2: 48, 4: 72, 8: 90, 16: 92}
"""Broken by the authors' code at 1,000 queries, of the 92 correct images in the first 100 rows."""


def baseline(bench: Bench, budget: int) -> Measurement:
    # Up to 4 pixels every step swaps one, so the start of a long run is a short run.
    return bench.ours(bench.cifar, "sparse-rs", budget, 5000 if budget in (1, 4) else PASSES, tuned=False)


def cifar_block(bench: Bench, start: int) -> tuple[nn.Module, Tensor, Tensor]:
    source, rows = open_image_set(bench.cifar.dataset), range(start, start + BLOCK)
    images = torch.stack([to_tensor(image) for _, image in source.read(rows)])
    return clo.load_model(bench.cifar.model), images, torch.tensor([source.label(row) for row in rows])


def clean(bench: Bench) -> None:
    rows = []
    for setting, size, known in ((bench.cifar, 10_000, "91.73%"), (bench.imagenet, 500, "91.20%")):
        run = bench.ours(replace(setting, limit=size), "npixel-random", 1, 1, tuned=False)
        rows.append([setting.name, size, f"{run['correct'] / size:.2%}", known])
    print_table("Clean accuracy", ["data", "images", "measured", "known"], rows)


def strength(bench: Bench) -> None:
    runs = {
        "npixel": [bench.ours(bench.cifar, "npixel", budget, PASSES) for budget in BUDGETS],
        "sparse-rs, plain": [baseline(bench, budget) for budget in BUDGETS],
    }
    header = ["attack", *(f"N={budget}" for budget in BUDGETS)]

    def table(rows: int) -> list[list[object]]:
        return [[name, *(count(run, rows, PASSES) for run in runs[name])] for name in runs]

    correct = runs["npixel"][0]["correct"]
    print_table(f"Broken at {PASSES} passes, of {correct} correct in 500 rows", header, table(500))
    authors = ["Sparse-RS, authors' code", *AUTHORS_SPARSE_RS.values()]
    print_table("Against the authors' Sparse-RS, first 100 rows", header, [table(100)[1], authors])

    def peer_pixels(name: str, peer: peers.Peer, budget: int) -> list[int]:
        pixels = []
        for start in range(0, bench.args.peer_rows, BLOCK):
            measure = partial(peers.measure, peer, *cifar_block(bench, start), budget, PASSES)
            pixels += bench.logged(f"cifar10 rows={start}+{BLOCK} {name} N={budget}", measure)["pixels"]
        return pixels

    rows = table(bench.args.peer_rows)
    for name, peer in {**peers.MINIMAL, **peers.PER_BUDGET}.items():
        found = {budget: peer_pixels(name, peer, 0 if name in peers.MINIMAL else budget) for budget in BUDGETS}
        rows.append([name, *(sum(pixels <= budget for pixels in found[budget]) for budget in BUDGETS)])
    print_table(f"Broken at {PASSES} passes, first {bench.args.peer_rows} rows", header, rows)


def speed(bench: Bench) -> None:
    attacks = "sparse-rs", "npixel"
    rows = [row for budget in (1, 4) for row in bench.race(bench.cifar, attacks, budget, 5000, LADDER)]
    print_races(attacks, rows + bench.race(bench.photos, attacks, 16, 1000, PHOTO_LADDER))


@torch.no_grad()
def one_corner_breaks(model: nn.Module, image: Tensor, label: Tensor) -> bool:
    """All 8,192 one-pixel corner edits, by a loop that shares no code with the attacks."""
    corners = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
    if model(image[None]).argmax() != label:
        return False
    for codes in torch.randperm(8192).split(64):
        batch = image.expand(64, -1, -1, -1).contiguous(memory_format=torch.channels_last)
        batch[torch.arange(64), :, codes // 256, codes // 8 % 32] = corners[codes % 8]
        if (model(batch).argmax(1) != label).any():
            return True
    return False


def exhaustive(bench: Bench) -> None:
    def breakable(start: int) -> Measurement:
        model, images, labels = cifar_block(bench, start)
        model.to(memory_format=torch.channels_last)
        return {"rows": [row for row in range(BLOCK) if one_corner_breaks(model, images[row], labels[row])]}

    def found(start: int, rows: list[int], passes: int) -> Measurement:
        model, images, labels = cifar_block(bench, start)
        row = clo.evaluate(model, (images[rows], labels[rows]), budget=1, queries=passes).rows[0]
        return {"found": row.n_correct - row.n_robust}

    totals: Counter[tuple[str, int]] = Counter()
    for start in range(0, bench.args.peer_rows, BLOCK):
        name = f"cifar10 rows={start}+{BLOCK} exhaustive"
        rows = bench.logged(name, partial(breakable, start))["rows"]
        totals["exhaustive", 8192] += len(rows)
        for passes in (PASSES, 10_000):
            run = bench.logged(f"{name}, then npixel queries={passes}", partial(found, start, rows, passes))
            totals["npixel", passes] += run["found"]
    title = f"Of the images that one corner pixel can break, first {bench.args.peer_rows} rows"
    print_table(title, ["search", "passes", "found"], [[*search, total] for search, total in totals.items()])


def effort(bench: Bench) -> None:
    """Success curves, on training images and on another draw of photos."""
    marks = (30, 100, 300, 1000, 2000, 20_000)
    training = Setting("cifar10-train", bench.cifar.model, bench.cifar.dataset, 40, split="train")
    photos = replace(bench.imagenet, name="imagenet-seed1", limit=10, seed=1)
    rows = []
    for setting, budgets, queries in ((training, BUDGETS, 20_000), (photos, (16,), 1000)):
        for budget in budgets:
            run = bench.ours(setting, "npixel", budget, queries)
            curve = [count(run, passes=mark) if mark <= queries else "" for mark in marks]
            rows.append([setting.name, budget, run["correct"], *curve])
    print_table("Broken by npixel within so many passes", ["data", "N", "correct", *map(str, marks)], rows)


class StartOfSparseRS(SparseRS):
    """The first steps of a run with the paper's 10,000 queries, whose passes the whole run can only exceed."""

    def swaps(self, step: int, queries: int, budget: int) -> int:
        return super().swaps(step, 10_000, budget)


def many_pixels(bench: Bench) -> None:
    attacks = {"standard": "standard", "sparse-rs": StartOfSparseRS()}
    runs = {name: bench.ours(bench.photos, attack, 50, PASSES) for name, attack in attacks.items()}
    rows = [[name, run["correct"], count(run), run["passes"]] for name, run in runs.items()]
    print_table(f"50 pixels on 20 photos, {PASSES} passes", ["attack", "correct", "broken", "passes in all"], rows)


if __name__ == "__main__":
    main(__doc__, clean, speed, strength, exhaustive, effort, many_pixels)
