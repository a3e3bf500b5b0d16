"""Splits a task into work units, and gives each a key that covers everything that can change its records."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import digest_of, key_of
from robustbench_clo.core.logits import finite
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.types import Progress
from robustbench_clo.data.batch import Batch
from robustbench_clo.data.framing import UNREPEATABLE
from robustbench_clo.data.seen import with_fingerprints
from robustbench_clo.evaluation.patch_store import PatchStore
from robustbench_clo.evaluation.replay import TO_REUSE, disagreements
from robustbench_clo.evaluation.sweep import SCORE_BASED, Sweep
from robustbench_clo.evaluation.task import Task
from robustbench_clo.models.identity import code_digest, fixed_images, weights_digest
from robustbench_clo.models.tuning import Plan, choose_plan
from robustbench_clo.models.wrappers import Described
from robustbench_clo.plugins.chains import stored
from robustbench_clo.plugins.registry import Plugin
from robustbench_clo.plugins.state import state_digest
from robustbench_clo.records.identity import Identity
from robustbench_clo.records.manifest import Manifest, Unit, evaluation_key
from robustbench_clo.records.setup import Setup
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.devices import unit_size_for
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.search.checks import AttackerView
from robustbench_clo.search.protocols import Attack, Trainable, Traits, load_attack
from robustbench_clo.slicing.reuse import reusing_passes

CPU_SECONDS, GPU_SECONDS = 0.2, 2
"""The latency is measured for about so long. On a GPU, the first batch of each size is slow."""
SIGNATURE_IMAGES = 8


class Planner:
    """Works out the keys, the work units and the manifest of each attack on one task."""

    def __init__(self, task: Task, setup: Setup, store: Store, tuned: bool, progress: Progress) -> None:
        self._task, self._setup, self._store, self._tuned, self._progress = task, setup, store, tuned, progress
        rows = list(task.labels)
        per_unit = unit_size_for(task.original.device, task.network_pixels)
        self._groups = [rows[start : start + per_unit] for start in range(0, len(rows), per_unit)]
        self._digests, fingerprints = self._read_all()
        first = next(task.batches(self._groups[:1]))
        task.framing.require_repeatable(task.image_set, first.indices, first.images)
        self.sample = to_unit(first.images).to(task.original.device)
        self._facts = facts_of(task, fingerprints)
        # The manifest has the digests of the bare model. The keys cover its defenses and other wrappers too.
        self._digests_of = cache(lambda module, spec: (weights_digest(module), code_digest(module, spec)))
        self._weights, self._code = self._digests_of(task.network, setup.model)
        self._model_key = self._key_of(task.original, setup.model, task.view)
        self._source_key, self._source_scores = None, None
        if task.source:
            self._source_key = self._key_of(task.attacked.engine, task.source.spec, task.attacked)
            # Records hold no scores of the source to replay, so its signature is taken on real images.
            images = self.sample[:SIGNATURE_IMAGES]
            content = key_of(self._source_key, digest_of(images))
            self._source_scores = store.model_key(content, _scores([task.attacked.engine], images))

    def _key_of(self, engine: Engine, spec: str | None, view: AttackerView) -> str:
        # Many models give the same votes or saturated outputs, so the signature includes the logits behind them.
        engines = [engine, view.engine] if view.flags or view.engine is not engine else [engine]
        with reusing_passes(self._task.certifier):
            signature = _scores(engines, fixed_images(self._task.framing.size))
        state = state_digest(engine.module, lambda: _scores([engine], self.sample[:1]))
        # A model may store its worker's rank, so all use the first worker's state. Real differences change signatures.
        content = key_of(*self._digests_of(engine.module, spec), current_workers().gather(state)[0])
        return self._store.model_key(content, signature)

    def _read_all(self) -> tuple[list[str], list[int]]:
        """Return each unit's digest and each image's fingerprint. An unreadable image fails here, before any attack."""
        task, workers, fingerprints, digests = self._task, current_workers(), dict[int, int](), dict[int, str]()
        groups = workers.share(self._groups)
        for batch in replace(task, image_set=with_fingerprints(task.image_set, fingerprints)).batches(groups):
            digests[batch.indices[0]] = batch.digest()
            self._progress("Reading images", len(digests) / len(groups))
        return workers.merge(digests), workers.merge(fingerprints)

    def avoid_stale_records(self, runs: Sequence[tuple[Plugin[Attack], Sweep]], patch_store: PatchStore | None) -> None:
        """Give the model a new key if the records under its key do not replay.

        Such records come from another model that the hashes cannot tell apart from this one. They are kept.
        """
        while any(current_workers().gather(not all(self._replays(*run, patch_store) for run in runs))):
            signature = self._store.signature(self._model_key)
            self._model_key = self._store.model_key(key_of(self._model_key, "next"), torch.tensor(signature))

    def _replays(self, plugin: Plugin[Attack], sweep: Sweep, patch_store: PatchStore | None) -> bool:
        units = current_workers().share(self._units(self._identity(plugin, sweep, patch_store)))
        finished = [unit for unit in units if self._store.holds(unit)]
        for done, (unit, batch) in enumerate(zip(finished, self.batches(finished), strict=True)):
            self._progress("Replaying stored records", done / len(finished))
            records = self._store.read_records(unit.key) or []
            if any(disagreements(self._task, batch, records, sweep.vote_seeds(self._task), sweep.region, TO_REUSE)):
                return False
        return True

    def batches(self, units: Sequence[Unit]) -> Iterator[Batch]:
        """Read each unit's images, and fail if they differ from those that its key was made from."""
        for unit, batch in zip(units, self._task.batches([unit.indices for unit in units]), strict=True):
            if batch.digest() != unit.images_digest:
                raise CloBenchError(UNREPEATABLE)
            yield batch

    @cached_property
    def _latency_ms(self) -> float:
        """The time per image in the fastest of a few full batches. A slow model runs only one, or a single image."""
        engine, seconds, per_image = self._task.original, list[float](), list[float]()
        for count in (1, *[engine.batch_size] * 5):
            started = time.perf_counter()
            with seeded(0, engine.device):
                engine.logits(self.sample, torch.arange(count) % len(self.sample))
            seconds.append(time.perf_counter() - started)
            per_image.append(seconds[-1] / count)
            if sum(seconds) > (CPU_SECONDS if engine.device.type == "cpu" else GPU_SECONDS):
                break
        return 1000 * min(per_image)

    def _identity(self, plugin: Plugin[Attack], sweep: Sweep, patch_store: PatchStore | None) -> Identity:
        task = self._task
        fallback = None if task.attacked.engine.gradients else load_attack(SCORE_BASED[sweep.threats[0].kind])
        identity = Identity(
            model=self._model_key,
            defense=task.defense.identity,
            framing=task.framing,
            attack=plugin.identity,
            budgets=list(map(str, sweep.threats)),
            queries=sweep.queries,
            seed=sweep.seed,
            target=sweep.target,
            device=task.original.device.type,
            tuned=self._tuned,
            region=sweep.region.text if sweep.region else "",
            traits={"searches": sweep.adapts(task), "converges": Traits.of(sweep.attack).converges},
            source=self._source_key,
            source_scores=self._source_scores,
            flags=task.flags,
            fallback=fallback.identity if fallback else None,
            trained_with=task.trained_with.identity,
            certified=task.certifier is not None,
            skip_certified=task.certifier is not None and sweep.skip_certified,
        )
        if patch_store and isinstance(sweep.attack, Trainable):
            # A patch depends on the model that it was trained on, and not on the one that is scored.
            shared = identity.model_dump(include={"framing", "attack", "seed", "target", "device", "tuned"})
            parts = shared, self._source_key or [self._model_key, stored(identity.defense)], patch_store.digest
            identity.patches.update({str(each): key_of(*parts, each.shape) for each in sweep.threats})
        return identity

    def _units(self, identity: Identity) -> list[Unit]:
        return [
            Unit(key=key_of(identity, digest), images_digest=digest, indices=group)
            for group, digest in zip(self._groups, self._digests, strict=True)
        ]

    def manifest(self, plugin: Plugin[Attack], sweep: Sweep, patch_store: PatchStore | None) -> Manifest:
        """Return the attack's manifest, which the first worker writes and the others read."""
        identity = self._identity(plugin, sweep, patch_store)
        key, workers = evaluation_key(self._units(identity)), current_workers()
        workers.require_same(key)
        if workers.leads:
            self._store.write_manifest(key, manifest := self._new_manifest(plugin, sweep, key, identity))
        workers.wait()
        return manifest if workers.leads else self._store.read_manifest(key)

    def _new_manifest(self, plugin: Plugin[Attack], sweep: Sweep, key: str, identity: Identity) -> Manifest:
        task, traits, earlier = self._task, Traits.of(sweep.attack), None
        with suppress(CloBenchError):  # a missing or damaged manifest is replaced
            earlier = self._store.read_manifest(key)
        if earlier and (earlier.plan.runs_on(task.original.device) or self._store.is_finished(earlier)):
            plan = earlier.plan
        elif self._tuned:
            self._progress("Tuning", 0)
            passes = len(task.labels) * len(sweep.threats) * sweep.queries
            plan = choose_plan(task.attacked.engine, self.sample, passes, min(each.count for each in sweep.threats))
        else:
            plan = Plan(batch_size=task.original.batch_size)
        return Manifest(
            model=task.model_name,
            defense=task.defense.name,
            dataset=task.image_set.name,
            attack=plugin.name,
            searches=sweep.adapts(task),
            budgets=identity.budgets,
            queries=sweep.queries,
            default_queries=sweep.attack.default_queries(task.framing.pixels),
            target=sweep.target,
            weights_digest=self._weights,
            code_digest=self._code,
            identity=identity,
            setup=self._setup,
            plan=plan,
            units=self._units(identity),
            source=task.source.name if task.source else None,
            flags=task.flags,
            vote_seeds=sweep.vote_seeds(task),
            gradients=traits.gradients,
            score_stages=list(traits.score_stages),
            patches=identity.patches,
            converges=traits.converges,
            latency_ms=min(self._latency_ms, (earlier and earlier.latency_ms) or math.inf),
            **self._facts,
        )


def facts_of(task: Task, fingerprints: Sequence[int]) -> dict[str, Any]:
    """Return the manifest's fields that follow from the model and its images alone, which `verify` recomputes."""
    rows = list(task.labels)
    labels = list(map(task.image_set.label, rows))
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
