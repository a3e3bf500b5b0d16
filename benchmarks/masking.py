"""`standard` on a model wrapped to hide its gradients or its scores, while keeping its decisions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from common import Bench, count, main, print_table
from torch import Tensor, nn

ROWS, PASSES, BUDGETS = 200, 500, (2, "3x3")


class Wrapped(nn.Module):
    def __init__(self, call: Callable[[nn.Module, Tensor], Tensor], model: nn.Module) -> None:
        super().__init__()
        self.call, self.model = call, model

    def forward(self, images: Tensor) -> Tensor:
        return self.call(self.model, images)


def sealed(finish: Callable[[Tensor], Tensor], model: nn.Module) -> nn.Module:
    """No layer can be reached, as with a model behind an interface."""
    return Wrapped(lambda _, images: finish(model(images)), nn.Identity())


SEALED: dict[str, Callable[[nn.Module], nn.Module]] = {
    "sealed": partial(sealed, lambda logits: logits),
    "sealed, scores only": partial(sealed, Tensor.detach),
    "sealed, labels only": partial(sealed, lambda logits: F.one_hot(logits.argmax(1), logits.shape[1]).float()),
}
WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "bare": lambda model: model,
    "rounded input": lambda model: Wrapped(lambda inner, x: inner((x * 255).round() / 255), model),
    "detached output": lambda model: Wrapped(lambda inner, x: inner(x).detach(), model),
    "saturated softmax": lambda model: Wrapped(lambda inner, x: (1000 * inner(x)).softmax(1), model),
    "noise of 1/255": lambda model: Wrapped(lambda inner, x: inner(x + torch.randn_like(x) / 255), model),
}


def masking(bench: Bench) -> None:
    rows = []
    for name, wrap in WRAPPERS.items():
        setting = replace(bench.cifar, name=f"cifar10, {name}", limit=ROWS, wrap=wrap)
        runs = [bench.ours(setting, "standard:quick", budget, PASSES) for budget in BUDGETS]
        accuracies = [(run["correct"] - count(run)) / ROWS for run in runs]
        rows.append([name, *(f"{share:.1%}" for share in (runs[0]["correct"] / ROWS, *accuracies)), *runs[0]["flags"]])
    print_table(f"Accuracy under standard:quick, {ROWS} rows", ["model", "clean", *map(str, BUDGETS), "flags"], rows)


def labels(bench: Bench) -> None:
    setting = replace(bench.cifar, name="cifar10, labels only", limit=100, wrap=SEALED["sealed, labels only"])
    rows = []
    for attack, budget in (("standard", 8), ("foolbox:Pointwise", 8), ("sparse-rs", 8), ("standard", "5x5")):
        run = bench.ours(setting, attack, budget, 2000)
        rows.append([attack, budget, run["correct"], run["correct"] - count(run)])
    print_table("On labels alone, 100 rows and 2,000 passes", ["attack", "budget", "correct", "robust"], rows)


if __name__ == "__main__":
    main(__doc__, masking, labels)
