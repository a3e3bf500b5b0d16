"""Makes the records of a run without an attack, which hold each image's label and certificates."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from robustbench_clo.core.threats import MAX_BUDGETS, Patch, Pixels, Threat, threats_of
from robustbench_clo.core.types import Size
from robustbench_clo.data.batch import Batch
from robustbench_clo.evaluation.sweep import Sweep, with_certificates
from robustbench_clo.evaluation.task import Task
from robustbench_clo.plugins.registry import Plugin, PluginIdentity
from robustbench_clo.records.record import Record
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.protocols import Attack
from robustbench_clo.search.verifier import Verifier, certificates
from robustbench_clo.slicing.reuse import reusing_passes

PATCH_STEPS = 8


class NoAttack:
    """What the records of `certify` name as their attack. It edits nothing, so no leaderboard ranks them."""

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = False
    threats: ClassVar[tuple[str, ...]] = "pixels", "patch"

    def default_queries(self, pixels: int) -> int:
        return 1

    def run(self, arena: Arena) -> None:
        """Leave the images as they are."""


NO_ATTACK: Plugin[Attack] = Plugin(NoAttack(), "none", PluginIdentity(name="none", version="1", options=""))


@dataclass(frozen=True)
class Certification(Sweep):
    """A sweep that searches for no edit, and so runs only the slices that the certificates need."""

    def run(self, batch: Batch, task: Task, tuned: Engine, report: Callable[[float], None]) -> list[Record]:
        started = time.perf_counter()
        with reusing_passes(task.certifier):
            verifier = Verifier(task.original, batch.images, batch.labels)
            proofs = certificates(task.certifier, task.original, verifier, self.threats)
        seconds = (time.perf_counter() - started) / (len(batch.labels) * len(self.threats))
        scores = verifier.clean_logits.numpy()
        images = list(zip(batch.indices, batch.names, batch.labels.tolist(), scores, strict=True))
        report(1)

        def records(threat: Threat) -> list[Record]:
            return [
                Record(index, name, label, str(threat), clean, clean, [], [], 0, None, 0.0, seconds)
                for index, name, label, clean in images
            ]

        return [each for threat in self.threats for each in with_certificates(records(threat), proofs[threat])]


def with_smaller_budgets(threats: Sequence[Threat], size: Size) -> list[Threat]:
    """The threats and evenly spaced smaller ones, which the curve and the median radius need. They cost no pass."""
    is_patch = isinstance(threats[-1], Patch)
    radii = {radius_of(threat) for threat in threats}
    room = min(MAX_BUDGETS - len(threats), PATCH_STEPS - 1 if is_patch else MAX_BUDGETS)
    missing = sorted(set(range(1, max(radii))) - radii)
    if len(missing) > room:
        missing = sorted({max(radii) * step // (room + 1) for step in range(1, room + 1)} - radii)
    smaller = [f"{radius}x{radius}" if is_patch else str(radius) for radius in missing]
    return threats_of([*smaller, *map(str, threats)], size)


def radius_of(threat: Threat) -> int:
    """A threat's number of pixels, or the side of its patch."""
    return threat.count if isinstance(threat, Pixels) else threat.side
