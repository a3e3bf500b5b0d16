"""The leaderboard's suite for either threat: gradient and score-based attacks in turn, each on the survivors."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from robustbench_clo.core.threats import Patch
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.protocols import Attack

from .npixel import NPixel
from .patch import PatchSearch
from .patch_rs import PatchRS
from .sparse_rs import SparseRS
from .spgd import SparsePGD

PASSES = {"quick": 500, "normal": 5000, "thorough": 25_000}
"""The passes for each image and budget, over all stages."""


@dataclass(frozen=True)
class Stage:
    name: str
    attack: Attack
    share: int
    gradients: bool


class SquareOfPixels(PatchSearch):
    """Searches for the largest square patch that fits a pixel budget."""

    def run(self, arena: Arena) -> None:
        height, width = arena.images.shape[2:]
        side = min(math.isqrt(arena.threat.count), height, width)
        with arena.narrowed(Patch(side, (height, width), f"{side}x{side}", arena.threat.region)):
            super().run(arena)


CASCADES = {
    "pixels": (
        Stage("npixel", NPixel(give_up=False), 72, True),
        Stage("patch", SquareOfPixels(give_up=False), 8, True),
        Stage("spgd", SparsePGD(), 3, True),
        Stage("npixel-scores", NPixel(gradients=False), 12, False),
        Stage("patch-scores", SquareOfPixels(gradients=False), 2, False),
        Stage("sparse-rs", SparseRS(), 5, False),
    ),
    "patch": (
        Stage("patch", PatchSearch(give_up=False), 72, True),
        Stage("patch-scores", PatchSearch(gradients=False), 22, False),
        Stage("patch-rs", PatchRS(), 6, False),
    ),
}
SHORTEST_STAGE = 100
"""A stage with fewer passes than this would find little, so the other stages get its share."""


@dataclass(frozen=True)
class Standard:
    effort: Literal["quick", "normal", "thorough"] | None = None
    """None means normal, except on the 20-photo sample, where the passes are cut."""

    version: ClassVar[int] = 4
    """Raise this with any change to a cascade or to one of its attacks."""
    searches: ClassVar[bool] = True
    on_device: ClassVar[bool] = True
    converges: ClassVar[bool] = True
    threats: ClassVar[tuple[str, ...]] = tuple(CASCADES)
    score_stages: ClassVar[tuple[str, ...]] = tuple(
        dict.fromkeys(stage.name for stages in CASCADES.values() for stage in stages if not stage.gradients)
    )

    def default_queries(self, pixels: int) -> int:
        return PASSES[self.effort or "normal"]

    def run(self, arena: Arena) -> None:
        stages = [stage for stage in CASCADES[arena.threat.kind] if arena.has_gradients or not stage.gradients]
        total = sum(stage.share for stage in stages)
        later = [] if arena.labels_only else stages[1:]
        stages = [stages[0], *(stage for stage in later if arena.queries * stage.share >= SHORTEST_STAGE * total)]
        for number, stage in enumerate(stages):
            if not len(rows := arena.open()):
                return
            left = int(arena.remaining()[rows].max())
            with arena.stage(stage.name, -(-left * stage.share // sum(later.share for later in stages[number:]))):
                stage.attack.run(arena)
