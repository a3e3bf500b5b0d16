"""Cuts a task into units, and names each by all that can change its records."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.checks import View
from robustbench_clo.data.framing import UNREPEATABLE
from robustbench_clo.data.seen import recording
from robustbench_clo.edits import to_unit
from robustbench_clo.engine import Engine, unit_size_for
from robustbench_clo.errors import CloBenchError
from robustbench_clo.files import digest_of, key_of
from robustbench_clo.models.identity import code_digest, fixed_images, weights_digest
from robustbench_clo.models.wrappers import Described
from robustbench_clo.patch_training import Workshop
from robustbench_clo.protocols import Attack, Progress, Trainable, Traits
from robustbench_clo.randomness import seeded
from robustbench_clo.recipe import Recipe
from robustbench_clo.records import FORMAT_VERSION, Manifest, Unit, evaluation_key
from robustbench_clo.referee import finite
from robustbench_clo.registry import Plugin, load_attack
from robustbench_clo.replay import TO_REUSE, disagreements
from robustbench_clo.state import state_digest
from robustbench_clo.store import Store
from robustbench_clo.sweep import SCORE_BASED, Sweep
from robustbench_clo.task import Batch, Task
from robustbench_clo.team import current_team
from robustbench_clo.tuning import Plan, choose_plan

LATENCY_SECONDS, SLOW_SECONDS = 0.1, 1
SIGNED_IMAGES = 8


class Planner:
    def __init__(self, task: Task, recipe: Recipe, store: Store, tuned: bool, progress: Progress) -> None:
        self._task, self._recipe, self._store, self._tuned, self._progress = task, recipe, store, tuned, progress
        rows = list(task.labels)
        per_unit = unit_size_for(task.original.device, task.network_pixels)
        self._groups = [rows[start : start + per_unit] for start in range(0, len(rows), per_unit)]
        self._digests, fingerprints = self._read_all()
        first = next(task.batches(self._groups[:1]))
        task.framing.require_repeatable(task.source, first.indices, first.images)
        self.sample = to_unit(first.images).to(task.original.device)
        self._facts = facts_of(task, fingerprints)
        # The manifest names the model as it was given; records depend on all that wraps it too.
        self._digests_of = cache(lambda module, spec: (weights_digest(module), code_digest(module, spec)))
        self._weights, self._code = self._digests_of(task.network, recipe.model)
        self._model_key = self._key_of(task.original, recipe.model, task.view)
        self._source_key, self._source_scores = None, None
        if task.surrogate:
            self._source_key = self._key_of(task.attacked.engine, task.surrogate.spec, task.attacked)
            # Records hold none of a source's scores to replay, so those of some real images sign for it.
            images = self.sample[:SIGNED_IMAGES]
            content = key_of(self._source_key, digest_of(images))
            self._source_scores = store.model_key(content, _scores([task.attacked.engine], images))

    def _key_of(self, engine: Engine, spec: str | None, view: View) -> str:
        # Votes or saturated outputs would be the same for many models, so the scores behind them sign too.
        signers = [engine, view.engine] if view.flags or view.engine is not engine else [engine]
        images = fixed_images(self._task.framing.size)
        signature = _scores(signers, images)
        state = state_digest(engine.module, lambda: _scores([engine], self.sample[:1]))
        # A model may hold its worker's rank. Workers that differ in more disagree on the signature.
        content = key_of(*self._digests_of(engine.module, spec), current_team().gather(state)[0])
        return self._store.model_key(content, signature)

    def _read_all(self) -> tuple[list[str], list[int]]:
        """Each unit's digest and each image's fingerprint. It finds an unreadable image before any long work."""
        task, team, fingerprints, digests = self._task, current_team(), dict[int, int](), dict[int, str]()
        groups = team.share(self._groups)
        for batch in replace(task, source=recording(task.source, fingerprints)).batches(groups):
            digests[batch.indices[0]] = batch.digest()
            self._progress("Reading images", len(digests) / len(groups))
        return team.merge(digests), team.merge(fingerprints)

    def avoid_stale_records(self, runs: Sequence[tuple[Plugin[Attack], Sweep]], workshop: Workshop | None) -> None:
        """If stored records do not replay, they are another model's. They stay, and this model gets the next key."""
        while any(current_team().gather(not all(self._replays(*run, workshop) for run in runs))):
            signature = self._store.signature(self._model_key)
            self._model_key = self._store.model_key(key_of(self._model_key, "next"), torch.tensor(signature))

    def _replays(self, plugin: Plugin[Attack], sweep: Sweep, workshop: Workshop | None) -> bool:
        units = current_team().share(self._units(self._identity(plugin, sweep, workshop)))
        stored = [unit for unit in units if self._store.holds(unit)]
        for done, (unit, batch) in enumerate(zip(stored, self.batches(stored), strict=True)):
            self._progress("Replaying stored records", done / len(stored))
            records = self._store.read_records(unit.key) or []
            if any(disagreements(self._task, batch, records, sweep.jury_seeds(self._task), TO_REUSE)):
                return False
        return True

    def batches(self, units: Sequence[Unit]) -> Iterator[Batch]:
        for unit, batch in zip(units, self._task.batches([unit.indices for unit in units]), strict=True):
            if batch.digest() != unit.images_digest:
                raise CloBenchError(UNREPEATABLE)
            yield batch

    @cached_property
    def _latency_ms(self) -> float:
        """The best of a few full batches. One will do if it is so slow that claiming its memory hardly counts."""
        engine, seconds = self._task.original, list[float]()
        rows = torch.arange(engine.batch_size) % len(self.sample)
        while len(seconds) < 5 and sum(seconds) < (SLOW_SECONDS if len(seconds) < 2 else LATENCY_SECONDS):
            started = time.perf_counter()
            with seeded(0, engine.device):
                engine.logits(self.sample, rows)
            seconds.append(time.perf_counter() - started)
        return 1000 * min(seconds) / len(rows)

    def _identity(self, plugin: Plugin[Attack], sweep: Sweep, workshop: Workshop | None) -> dict[str, Any]:
        task = self._task
        identity: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "model": self._model_key,
            "defense": task.defense.identity,
            "framing": task.framing.model_dump(mode="json"),
            "attack": plugin.identity,
            "budgets": list(map(str, sweep.threats)),
            "queries": sweep.queries,
            "seed": sweep.seed,
            "target": sweep.target,
            "device": task.original.device.type,
            "tuned": self._tuned,
        }
        patches = {}
        identity["traits"] = {"searches": sweep.adapts(task), "converges": Traits.of(sweep.attack).converges}
        if workshop and isinstance(sweep.attack, Trainable):
            # A patch depends on the model that it was trained on, and not on the one that is scored.
            shared = {key: identity[key] for key in ("framing", "attack", "seed", "target", "device", "tuned")}
            trained_on = self._source_key or [self._model_key, identity["defense"]]
            patches = {str(each): key_of(shared, trained_on, workshop.digest, each.shape) for each in sweep.threats}
        fallback = (
            load_attack(SCORE_BASED[sweep.threats[0].kind]).identity if not task.attacked.engine.gradients else None
        )
        # Only where they apply, so that a plain run keeps its keys and its stored records.
        further: dict[str, object] = {
            "source": self._source_key,
            "source_scores": self._source_scores,
            "flags": task.flags,
            "patches": patches,
            "fallback": fallback,
        }
        further |= {"trained_with": task.trained_with.identity}
        further |= {"certified": task.certifier is not None, "skip_certified": task.certifier and sweep.skip_certified}
        return identity | {key: value for key, value in further.items() if value}

    def _units(self, identity: dict[str, Any]) -> list[Unit]:
        return [
            Unit(key=key_of(identity, digest), images_digest=digest, indices=group)
            for group, digest in zip(self._groups, self._digests, strict=True)
        ]

    def manifest(self, plugin: Plugin[Attack], sweep: Sweep, workshop: Workshop | None) -> Manifest:
        identity = self._identity(plugin, sweep, workshop)
        units = self._units(identity)
        key = evaluation_key(units)
        team = current_team()
        team.require_same(key)
        if team.leads:
            self._store.write_manifest(key, self._described(plugin, sweep, key, identity, units))
        team.wait()
        return self._store.read_manifest(key)

    def _described(
        self,
        plugin: Plugin[Attack],
        sweep: Sweep,
        key: str,
        identity: dict[str, Any],
        units: list[Unit],
    ) -> Manifest:
        task, traits, earlier = self._task, Traits.of(sweep.attack), None
        with suppress(CloBenchError):  # there is none, or a damaged one, which this replaces
            earlier = self._store.read_manifest(key)
        if earlier and (earlier.plan.runs_on(task.original.device) or self._store.is_finished(earlier)):
            plan = earlier.plan
        elif self._tuned:
            self._progress("Tuning", 0)
            passes = len(task.labels) * len(sweep.threats) * sweep.queries
            plan = choose_plan(task.attacked.engine, self.sample, passes)
        else:
            plan = Plan(batch_size=task.original.batch_size)
        return Manifest(
            model=task.model_name,
            defense=task.defense.name,
            dataset=task.source.name,
            attack=plugin.name,
            searches=sweep.adapts(task),
            budgets=list(map(str, sweep.threats)),
            queries=sweep.queries,
            default_queries=sweep.attack.default_queries(task.framing.pixels),
            target=sweep.target,
            weights_digest=self._weights,
            code_digest=self._code,
            identity=identity,
            recipe=self._recipe,
            plan=plan,
            units=units,
            source=task.surrogate.name if task.surrogate else None,
            flags=task.flags,
            jury_seeds=sweep.jury_seeds(task),
            gradients=traits.gradients,
            score_stages=list(traits.score_stages),
            patches=identity.get("patches", {}),
            converges=traits.converges,
            latency_ms=min(self._latency_ms, (earlier and earlier.latency_ms) or math.inf),
            **self._facts,
        )


def facts_of(task: Task, fingerprints: Sequence[int]) -> dict[str, Any]:
    """The manifest's fields that follow from the model and its images alone, so that `verify` can work them out too."""
    rows = list(task.labels)
    labels = list(map(task.source.label, rows))
    history = task.network.history if isinstance(task.network, Described) else ()
    return {
        "trained_with": task.trained_with.name,
        "framing": task.framing,
        "chance": 1 / len(task.classes),
        "images_key": key_of(rows, sorted(set(fingerprints)), labels),
        "image_keys": [key_of(fingerprint)[:16] for fingerprint in fingerprints],
        "trained_on": task.trained_on,
        "class_names": {label: task.vocabulary.name_of(label) for label in sorted(set(task.labels.values()))},
        "parameters": sum(parameter.numel() for parameter in task.original.module.parameters()),
        "history": [point.model_copy(update={"sparsity": {}}) for point in history],
    }


def _scores(engines: Sequence[Engine], images: Tensor) -> Tensor:
    with seeded(0, engines[0].device):
        return torch.cat([finite(engine.logits(images)) for engine in engines])
