"""The leaderboard's suite for either threat: gradient and score-based attacks in turn, each on the survivors."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from robustbench_clo.arena import Arena
from robustbench_clo.protocols import Attack

from .npixel import NPixel
from .patch import PatchSearch
from .patch_rs import PatchRS
from .sparse_rs import SparseRS
from .spgd import SparsePGD

PASSES = {"quick": 500, "normal": 5000, "thorough": 25_000}
"""Per image and budget, over all stages."""


@dataclass(frozen=True)
class Stage:
    name: str
    attack: Attack
    share: int
    gradients: bool


CASCADES = {
    "pixels": (
        Stage("npixel", NPixel(), 55, True),
        Stage("spgd", SparsePGD(), 5, True),
        Stage("npixel-scores", NPixel(gradients=False), 25, False),
        Stage("sparse-rs", SparseRS(), 15, False),
    ),
    "patch": (
        Stage("patch", PatchSearch(), 60, True),
        Stage("patch-scores", PatchSearch(gradients=False), 25, False),
        Stage("patch-rs", PatchRS(), 15, False),
    ),
}


@dataclass(frozen=True)
class Standard:
    effort: Literal["quick", "normal", "thorough"] | None = None
    """None is normal, except on the 20-photo sample."""

    version: ClassVar[int] = 1
    """It rises with any change to a cascade or to one of its attacks."""
    searches: ClassVar[bool] = True
    converges: ClassVar[bool] = True
    threats: ClassVar[tuple[str, ...]] = tuple(CASCADES)
    score_stages: ClassVar[tuple[str, ...]] = tuple(
        stage.name for stages in CASCADES.values() for stage in stages if not stage.gradients
    )

    def default_queries(self, pixels: int) -> int:
        return PASSES[self.effort or "normal"]

    def run(self, arena: Arena) -> None:
        stages = [stage for stage in CASCADES[arena.threat.kind] if arena.has_gradients or not stage.gradients]
        for number, stage in enumerate(stages):
            if not len(rows := arena.open()):
                return
            left = int(arena.remaining()[rows].min())
            with arena.stage(stage.name, -(-left * stage.share // sum(later.share for later in stages[number:]))):
                stage.attack.run(arena)
