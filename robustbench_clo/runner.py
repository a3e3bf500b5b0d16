"""Runs those units of an evaluation that the store does not hold yet. Workers deal them out among themselves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from robustbench_clo.engine import Engine, within_memory
from robustbench_clo.examples import ExampleWriter
from robustbench_clo.patch_training import Workshop
from robustbench_clo.planning import Planner
from robustbench_clo.protocols import Attack, Progress, Trainable
from robustbench_clo.records import Manifest
from robustbench_clo.registry import Plugin
from robustbench_clo.store import Store
from robustbench_clo.sweep import Sweep
from robustbench_clo.task import Task
from robustbench_clo.team import current_team
from robustbench_clo.threats import Patch, Threat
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
        team, task = current_team(), self.task
        engine = cache(partial(build_engine, task.attacked.engine, manifest.plan, self.planner.sample))
        if self.workshop and isinstance(sweep.attack, Trainable):
            sweep = replace(sweep, trained=self._patches(self.workshop, plugin, sweep, manifest, engine))
        units = team.share(list(enumerate(manifest.units)))
        missing = team.merge({at: at for at, unit in units if self.store.read_table(unit.key) is None})
        todo = team.share([manifest.units[at] for at in missing])
        finished = 1 - len(missing) / len(manifest.units)
        for done, (unit, batch) in enumerate(zip(todo, self.planner.batches(todo), strict=True)):

            def report(share: float, done: int = done) -> None:
                self.progress(plugin.name, finished + (1 - finished) * (done + share) / len(todo))

            attack = partial(sweep.run, batch, task, engine(), report)
            self.store.write_records(unit.key, within_memory(attack, engine(), task.original, task.attacked.engine))
        team.wait()
        self.progress(plugin.name, 1)
        return manifest

    def _patches(
        self, workshop: Workshop, plugin: Plugin[Any], sweep: Sweep, manifest: Manifest, engine: Callable[[], Engine]
    ) -> dict[Threat, Tensor]:
        def patch(threat: Patch) -> Tensor:
            report = partial(self.progress, f"Training {plugin.name} at {threat}")
            return workshop.patch(manifest.patches[str(threat)], plugin.instance, threat, sweep.target, engine, report)

        team, threats = current_team(), [threat for threat in sweep.threats if isinstance(threat, Patch)]
        for threat in team.share(list({threat.side: threat for threat in threats}.values())):
            patch(threat)
        team.wait()
        return {threat: patch(threat) for threat in threats}

    def save_examples(self, manifest: Manifest, writer: ExampleWriter) -> None:
        for unit, batch in zip(manifest.units, self.planner.batches(manifest.units), strict=True):
            writer.add(batch, self.store.unit_records(unit))
        writer.draw_sheet()
