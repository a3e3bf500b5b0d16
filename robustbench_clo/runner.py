"""Cuts a task into units, and runs those that the store does not hold yet."""

from collections.abc import Callable
from functools import cache

from robustbench_clo.edits import to_unit
from robustbench_clo.engine import Engine, unit_size_for
from robustbench_clo.errors import CloBenchError
from robustbench_clo.examples import ExampleWriter
from robustbench_clo.models.identity import code_digest, fixed_images, weights_digest
from robustbench_clo.protocols import Attack
from robustbench_clo.records import FORMAT_VERSION, Manifest, Unit
from robustbench_clo.referee import finite
from robustbench_clo.registry import Plugin
from robustbench_clo.store import Store, key_of
from robustbench_clo.sweep import Sweep
from robustbench_clo.task import Recipe, Task
from robustbench_clo.tuning import Plan, build_engine, choose_plan

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is finished."""


class Runner:
    def __init__(self, task: Task, recipe: Recipe, store: Store, tuned: bool, progress: Progress) -> None:
        self._task, self._recipe, self._store, self._tuned, self._progress = task, recipe, store, tuned, progress
        rows = list(task.labels)
        per_unit = unit_size_for(task.original.device, task.framing.network_pixels)
        self._groups = [rows[start : start + per_unit] for start in range(0, len(rows), per_unit)]
        # Reading everything first finds an unreadable image before any long work.
        self._digests: list[str] = []
        for batch in task.batches(self._groups):
            if not self._digests:
                self._sample = to_unit(batch.images).to(task.original.device)
            self._digests.append(batch.digest())
            progress("Reading images", len(self._digests) / len(self._groups))
        # The manifest names the model as it was given; records depend on all that wraps it too.
        digests = cache(lambda module: (weights_digest(module), code_digest(module, recipe.model)))
        self._weights, self._code = digests(task.network)
        content = key_of(*digests(task.original.module))
        self._model_key = store.model_key(content, finite(task.original.logits(fixed_images(task.framing.size))))

    def run(self, plugin: Plugin[Attack], sweep: Sweep) -> Manifest:
        manifest = self._manifest(plugin, sweep)
        todo = [unit for unit in manifest.units if self._store.read_records(unit.key) is None]
        engine = self._engine(manifest.plan) if todo else self._task.original
        total = len(self._task.labels)
        done = total - sum(len(unit.indices) for unit in todo)
        for unit, batch in zip(todo, self._task.batches([unit.indices for unit in todo]), strict=True):
            if batch.digest() != unit.images_digest:
                raise CloBenchError("The images differ each time they are read. Remove random transforms.")

            def report(share: float, done: int = done, size: int = len(unit.indices)) -> None:
                self._progress(plugin.name, (done + share * size) / total)

            self._store.write_records(unit.key, sweep.run(batch, self._task.original, engine, report))
            done += len(unit.indices)
        self._progress(plugin.name, 1)
        return manifest

    def save_examples(self, manifest: Manifest, writer: ExampleWriter) -> None:
        for unit, batch in zip(manifest.units, self._task.batches(self._groups), strict=True):
            writer.add(batch, self._store.read_records(unit.key) or [])
        writer.draw_sheet()

    def _manifest(self, plugin: Plugin[Attack], sweep: Sweep) -> Manifest:
        task = self._task
        identity: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "model": self._model_key,
            "defense": task.defense.identity if task.defense else None,
            "framing": task.framing.model_dump(mode="json"),
            "attack": plugin.identity,
            "budgets": list(map(str, sweep.threats)),
            "queries": sweep.queries,
            "seed": sweep.seed,
            "target": sweep.target,
            "device": task.original.device.type,
            "tuned": self._tuned,
        }
        units = [
            Unit(key=key_of(identity, digest), images_digest=digest, indices=group)
            for group, digest in zip(self._groups, self._digests, strict=True)
        ]
        key = key_of([unit.key for unit in units])
        if key in self._store.manifest_keys():
            plan = self._store.read_manifest(key).plan
        elif self._tuned:
            self._progress("Tuning", 0)
            plan = choose_plan(task.original, self._sample, len(task.labels) * len(sweep.threats) * sweep.queries)
        else:
            plan = Plan(batch_size=task.original.batch_size)
        manifest = Manifest(
            model=task.model_name,
            defense=task.defense.name if task.defense else None,
            dataset=task.source.name,
            attack=plugin.name,
            searches=sweep.attack.searches,
            budgets=list(map(str, sweep.threats)),
            queries=sweep.queries,
            default_queries=sweep.attack.default_queries(task.framing.pixels),
            target=sweep.target,
            weights_digest=self._weights,
            code_digest=self._code,
            identity=identity,
            recipe=self._recipe,
            framing=task.framing,
            plan=plan,
            units=units,
        )
        self._store.write_manifest(key, manifest)
        return manifest

    def _engine(self, plan: Plan) -> Engine:
        return build_engine(self._task.original, plan, self._sample)
