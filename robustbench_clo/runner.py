"""Runs those units of an evaluation that the store does not hold yet."""

from dataclasses import dataclass, replace
from functools import cache, partial

from robustbench_clo.examples import ExampleWriter
from robustbench_clo.patch_training import Workshop
from robustbench_clo.planning import Planner
from robustbench_clo.protocols import Attack, Progress, Trainable
from robustbench_clo.records import Manifest
from robustbench_clo.registry import Plugin
from robustbench_clo.store import Store
from robustbench_clo.sweep import Sweep
from robustbench_clo.task import Task
from robustbench_clo.threats import Patch
from robustbench_clo.tuning import build_engine


@dataclass(frozen=True)
class Runner:
    task: Task
    planner: Planner
    store: Store
    workshop: Workshop | None
    progress: Progress

    def run(self, plugin: Plugin[Attack], sweep: Sweep) -> Manifest:
        manifest = self.planner.manifest(plugin, sweep, self.workshop)
        todo = [unit for unit in manifest.units if self.store.read_records(unit.key) is None]
        engine = cache(partial(build_engine, self.task.attacked.engine, manifest.plan, self.planner.sample))
        for threat in sweep.threats:
            if self.workshop and isinstance(sweep.attack, Trainable) and isinstance(threat, Patch):
                tell = partial(self.progress, f"Training {plugin.name} at {threat}")
                picture = self.workshop.patch(
                    manifest.patches[str(threat)], sweep.attack, threat, sweep.target, engine, tell
                )
                sweep = replace(sweep, trained={**sweep.trained, threat: picture})
        total = len(self.task.labels)
        done = total - sum(len(unit.indices) for unit in todo)
        for unit, batch in zip(todo, self.planner.batches(todo), strict=True):

            def report(share: float, done: int = done, size: int = len(unit.indices)) -> None:
                self.progress(plugin.name, (done + share * size) / total)

            self.store.write_records(unit.key, sweep.run(batch, self.task, engine(), report))
            done += len(unit.indices)
        self.progress(plugin.name, 1)
        return manifest

    def save_examples(self, manifest: Manifest, writer: ExampleWriter) -> None:
        for unit, batch in zip(manifest.units, self.planner.batches(manifest.units), strict=True):
            writer.add(batch, self.store.read_records(unit.key) or [])
        writer.draw_sheet()
