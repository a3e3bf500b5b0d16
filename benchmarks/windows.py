"""How cheap and how accurate the estimates of `Arena.screen` and of a transformer's probe are, beside whole passes."""

from functools import partial

import torch
from common import Bench, Measurement, main, print_table, seconds

import robustbench_clo as clo
from robustbench_clo import Arena, Edits

MODELS = (
    "resnet50.a1_in1k",
    "efficientnet_b0",
    "vgg16.tv_in1k",
    "convnext_tiny.fb_in22k_ft_in1k",
    "inception_v3.tv_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
)
PHOTOS, PIXELS = 4, 24


class Comparison:
    """An attack that only compares the estimated effects of single white or black pixels with their true ones."""

    version, searches = 1, True

    def __init__(self) -> None:
        self.correlations: list[float] = []
        self.speed_ups: list[float] = []

    def default_queries(self, pixels: int) -> int:
        return 1000

    def run(self, arena: Arena) -> None:
        rows, width, found = arena.open(), arena.images.shape[3], {}
        lines = torch.arange(5, width, 16)  # one pixel in each token
        positions = (lines[:, None] * width + lines).flatten().repeat(len(rows), 1)
        pixels = Edits(positions, (arena.colors_at(rows, positions).mean(2, True) < 0.5).float().expand(-1, -1, 3))
        chosen = torch.randperm(positions.shape[1], generator=arena.generator)[:PIXELS]
        singles = Edits(positions[:, chosen, None], pixels.colors[:, chosen, None])
        each, clean = rows.repeat_interleave(PIXELS), Edits.empty(len(rows))

        def whole() -> None:
            found["true"] = arena.margins(each, Edits(singles.positions.flatten(0, 1), singles.colors.flatten(0, 1)))

        def windows() -> None:
            found["estimate"] = arena.margins_of(each, arena.screen(rows, clean, singles, 1)[1].flatten(0, 1))

        def tokens() -> None:
            found["estimate"] = arena.probe(rows, clean, [pixels], arena.margins_of).flatten(1)[:, chosen]

        estimate, rated = (tokens, positions.shape[1]) if arena.probes_tokens else (windows, PIXELS)
        estimate()  # finds the windows' cost, and warms up
        each_estimate = seconds(estimate) / rated  # first, since a real trial may break an image and close its row
        self.speed_ups.append(seconds(whole) / PIXELS / each_estimate)
        pairs = torch.stack([found[name].view(len(rows), -1) for name in ("true", "estimate")], 1)
        self.correlations += [float(pair.corrcoef()[0, 1]) for pair in pairs]


def estimates(bench: Bench) -> None:
    def measure(model: str) -> Measurement:
        comparison = Comparison()
        clo.evaluate(model, bench.photos.dataset, comparison, budget=1, limit=PHOTOS, device=bench.args.device)
        return {name: [round(each, 2) for each in values] for name, values in vars(comparison).items()}

    rows = []
    for model in MODELS:
        found = bench.logged(f"estimates {model}", partial(measure, model))
        rows.append([model, found["speed_ups"][0], ", ".join(map(str, sorted(found["correlations"])))])
    print_table("Estimates of single pixels", ["model", "times faster", "correlation on each photo"], rows)


if __name__ == "__main__":
    main(__doc__, estimates)
