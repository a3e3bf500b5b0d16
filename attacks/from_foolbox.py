"""foolbox's sparse attacks, as foolbox:L0FMN, L0BrendelBethge, Pointwise or SaltAndPepperNoise.

They minimise the number of changed channel values, not of pixels. Any image that they try counts as an edit if it is
within the pixel budget.
"""

import inspect
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from typing import Any

import foolbox

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.search.arena import Arena

from .shared.libraries import check_options, choose, counted, version_with

PASSES_PER_STEP = {"L0FMNAttack": 2, "L0BrendelBethgeAttack": 2, "PointwiseAttack": 1, "SaltAndPepperNoiseAttack": 1}
NEED_A_START = ("L0BrendelBethgeAttack", "PointwiseAttack")
"""These start from adversarial noise, and give up a whole batch if they find none for one image."""


class Foolbox:
    version = version_with(1, "foolbox")
    searches = True

    def __init__(self, name: str = "L0FMN", **options: Any) -> None:
        self._name, self._options = choose("foolbox", name, PASSES_PER_STEP), options
        self.gradients = PASSES_PER_STEP[self._name] == 2
        if self._name == "L0BrendelBethgeAttack" and not find_spec("numba"):
            raise CloBenchError("foolbox's L0BrendelBethge needs numba. Install it with `pip install numba`.")
        check_options(getattr(foolbox.attacks, self._name), options)

    def default_queries(self, pixels: int) -> int:
        steps = max(1000, int(self._options.get("steps", 0)))
        # Neither the search for a start nor Pointwise has a number of steps, so they get a fixed allowance.
        return PASSES_PER_STEP[self._name] * steps + 8000 * (self._name in NEED_A_START)

    def run(self, arena: Arena) -> None:
        factory, options = getattr(foolbox.attacks, self._name), dict(self._options)
        if "steps" in inspect.signature(factory).parameters:  # so that its schedule ends with the passes
            options.setdefault("steps", max(1, arena.queries // PASSES_PER_STEP[self._name]))
        alone = self._name in NEED_A_START
        for rows in arena.open().split(1 if alone else arena.batch_size):
            goal: foolbox.Criterion = foolbox.Misclassification(arena.labels[rows])
            if arena.targets is not None:
                goal = foolbox.TargetedMisclassification(arena.targets[rows])
            # foolbox fails an assertion if it finds no start.
            with counted(arena, rows, self._name) as model, suppress(AssertionError) if alone else nullcontext():
                factory(**options).run(foolbox.PyTorchModel(model, (0, 1), "cpu"), arena.images[rows], goal)
