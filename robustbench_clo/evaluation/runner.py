"""Runs the work units of an evaluation that are not stored yet, shared out among the workers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

from torch import Tensor

from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.core.types import Progress
from robustbench_clo.evaluation.patch_store import PatchStore
from robustbench_clo.evaluation.planning import Planner
from robustbench_clo.evaluation.sweep import Sweep
from robustbench_clo.evaluation.task import Task
from robustbench_clo.models.tuning import build_engine
from robustbench_clo.plotting.examples import ExampleWriter
from robustbench_clo.plugins.registry import Plugin
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.engine import Engine, within_memory
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.search.protocols import Attack, Trainable


@dataclass(frozen=True)
class Runner:
    task: Task
    planner: Planner
    store: Store
    patch_store: PatchStore | None
    progress: Progress

    def run(self, plugin: Plugin[Attack], sweep: Sweep) -> Manifest:
        """Run one attack on the units that lack records, and return its manifest."""
        manifest = self.planner.manifest(plugin, sweep, self.patch_store)
        workers, task = current_workers(), self.task
        engine = cache(partial(build_engine, task.attacked.engine, manifest.plan, self.planner.sample))
        if self.patch_store and isinstance(sweep.attack, Trainable):
            sweep = replace(sweep, trained=self._patches(self.patch_store, sweep, manifest, engine))
        units = workers.share(list(enumerate(manifest.units)))
        missing = workers.merge({at: at for at, unit in units if self.store.read_table(unit.key) is None})
        todo = workers.share([manifest.units[at] for at in missing])
        finished = 1 - len(missing) / len(manifest.units)
        for done, (unit, batch) in enumerate(zip(todo, self.planner.batches(todo), strict=True)):

            def report(share: float, done: int = done) -> None:
                self.progress(plugin.name, finished + (1 - finished) * (done + share) / len(todo))

            attack = partial(sweep.run, batch, task, engine(), report)
            self.store.write_records(unit.key, within_memory(attack, engine(), task.original, task.attacked.engine))
        workers.wait()
        self.progress(plugin.name, 1)
        return manifest

    def _patches(
        self, patch_store: PatchStore, sweep: Sweep, manifest: Manifest, engine: Callable[[], Engine]
    ) -> dict[Threat, Tensor]:
        """Return a universal patch for each budget. The workers share out the training of the different sizes."""

        def patch(threat: Patch) -> Tensor:
            attack, key = cast(Trainable, sweep.attack), manifest.patches[str(threat)]
            report = partial(self.progress, f"Training {manifest.attack} at {threat}")
            return patch_store.patch(key, attack, threat, sweep.shared_target, engine, report)

        workers, threats = current_workers(), [threat for threat in sweep.threats if isinstance(threat, Patch)]
        for threat in workers.share(list({threat.side: threat for threat in threats}.values())):
            patch(threat)
        workers.wait()
        return {threat: patch(threat) for threat in threats}

    def save_examples(self, manifest: Manifest, writer: ExampleWriter) -> None:
        for unit, batch in zip(manifest.units, self.planner.batches(manifest.units), strict=True):
            writer.add(batch, self.store.unit_records(unit))
        writer.draw_sheet()
