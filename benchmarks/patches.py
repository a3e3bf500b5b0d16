"""Patch attacks side by side: time to the baseline's success, strength at equal passes, and universal patches."""

from dataclasses import replace

import numpy as np
from common import Bench, Measurement, count, main, print_races, print_table
from torch import nn

from robustbench_clo import Arena
from robustbench_clo.attacks.shared.libraries import counted

BUDGETS = ("2x2", "3x3", "5x5")
PASSES = 1000
LADDER = (10, 15, 20, 25, 30, 35, 40, 50, 60, 80, 100, 150, 200, 300, 500, 1000)
PHOTO_LADDER = (5, 10, 15, 20, 30, 45, 60, 100, 200, 500, 1000)
AUTHORS_PATCH_RS = (56, 66, 82)
"""Broken by the authors' code at 1,000 queries, of the 92 correct images in the first 100 rows."""
TOASTER = 859
ART_RATES, ART_TRIAL_ROUNDS, ART_ROUNDS, ART_IMAGES = (0.03, 0.1, 0.3), 2, 12, 400
STEP_LADDER = (50, 100, 200, 400, 1000)


class ArtPerImage:
    """ART's patch attack on one image at a time: upright, in the middle, and stopped at its first success."""

    version, searches, threats = 1, True, ("patch",)

    def default_queries(self, pixels: int) -> int:
        return PASSES

    def run(self, arena: Arena) -> None:
        from art.attacks.evasion import AdversarialPatchPyTorch
        from art.estimators.classification import PyTorchClassifier

        side, middle = arena.patch.side, tuple(((arena.patch.places - 1) // 2).tolist())
        options = {"patch_shape": (3, side, side), "patch_location": middle, "patch_type": "square", "rotation_max": 0}
        for row in arena.open().split(1):
            with counted(arena, row, "ART") as model:
                classifier = PyTorchClassifier(
                    model, nn.CrossEntropyLoss(), (3, 32, 32), 10, clip_values=(0, 1), device_type="cpu"
                )
                attack = AdversarialPatchPyTorch(
                    classifier, learning_rate=0.2, max_iter=arena.queries, targeted=False, verbose=False, **options
                )
                attack.generate(arena.images[row].numpy(), np.eye(10)[arena.labels[row].numpy()])


def speed(bench: Bench) -> None:
    attacks = "patch-rs", "patch"
    rows = [row for budget in BUDGETS for row in bench.race(bench.cifar, attacks, budget, PASSES, LADDER)]
    print_races(attacks, rows + bench.race(bench.photos, attacks, "20x20", PASSES, PHOTO_LADDER))


def strength(bench: Bench) -> None:
    runs = {
        "patch": [bench.ours(bench.cifar, "patch", budget, PASSES) for budget in BUDGETS],
        "patch-rs, plain": [bench.ours(bench.cifar, "patch-rs", budget, PASSES, tuned=False) for budget in BUDGETS],
    }
    header = ["attack", *BUDGETS]
    print_table(f"Broken at {PASSES} passes, 500 rows", header, [[name, *map(count, runs[name])] for name in runs])
    first = replace(bench.cifar, limit=100)
    runs["patch, scores only"] = [bench.ours(first, "patch:gradients=false", budget, PASSES) for budget in BUDGETS]
    runs["ART, per image"] = [bench.ours(first, ArtPerImage(), budget, PASSES) for budget in BUDGETS]
    rows = [[name, *(count(run, 100) for run in runs[name])] for name in runs]
    print_table("The first 100 rows", header, [*rows, ["Sparse-RS, authors' code", *AUTHORS_PATCH_RS]])


def universal(bench: Bench) -> None:
    """Trained on 400 photos and scored on the other 100."""
    photos = replace(bench.imagenet, limit=100)

    def art(rate: float, rounds: int) -> Measurement:
        attack = f"art:AdversarialPatch,images={ART_IMAGES},batch_size=4,max_iter={rounds},learning_rate={rate}"
        return bench.ours(photos, attack, "50x50", 1, tuned=False, target=TOASTER)

    def ours(steps: int, target: int = TOASTER) -> Measurement:
        return bench.ours(photos, f"patch-universal:steps={steps}", "50x50", 1, target=target)

    # ART gets the rate that does best on the scored photos, which can only flatter it.
    runs = {f"ART, rate {rate}, {ART_TRIAL_ROUNDS} rounds": art(rate, ART_TRIAL_ROUNDS) for rate in ART_RATES}
    rate = max(ART_RATES, key=lambda rate: art(rate, ART_TRIAL_ROUNDS)["target_lead"])
    runs[f"ART, rate {rate}, {ART_ROUNDS} rounds"] = rival = art(rate, ART_ROUNDS)
    for steps in STEP_LADDER:
        runs[f"patch-universal, {steps} steps"] = run = ours(steps)
        if run["target_success"] >= max(rival["target_success"], 0.01):
            break
    runs[f"patch-universal, {STEP_LADDER[-1]} steps"] = ours(STEP_LADDER[-1])

    files = {int(file.name.partition("_")[0]): file for file in sorted((bench.args.data / "stickers").glob("*.png"))}
    stickers = {aim: bench.ours(photos, f"sticker:{file}", "50x50", 1, target=aim) for aim, file in files.items()}
    runs |= {f"sticker {files[aim].stem}": run for aim, run in stickers.items()}
    for aim in sorted(stickers, key=lambda aim: (stickers[aim]["target_success"], stickers[aim]["target_lead"]))[-2:]:
        runs[f"patch-universal, 400 steps, {files[aim].stem}"] = ours(400, aim)
    rows = [
        [name, f"{run['target_success']:.0%}", run["target_lead"], count(run), run["seconds"]]
        for name, run in runs.items()
    ]
    print_table("50×50 on ResNet-50", ["patch", "reach the target", "its mean lead", "broken", "seconds"], rows)


if __name__ == "__main__":
    main(__doc__, speed, strength, universal)
