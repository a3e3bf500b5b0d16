"""`verify`: replays stored edits against the model, trusting nothing that the records say."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.types import Progress, no_progress
from robustbench_clo.data.catalog import locate_dataset
from robustbench_clo.data.seen import with_fingerprints
from robustbench_clo.evaluation.opening import open_task
from robustbench_clo.evaluation.planning import facts_of
from robustbench_clo.evaluation.replay import TO_VERIFY, disagreements
from robustbench_clo.evaluation.task import UNSEEN, Task
from robustbench_clo.models.identity import code_digest, weights_digest
from robustbench_clo.models.loading import load_model, name_of
from robustbench_clo.models.pretrained import is_published
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.plugins.chains import Chain, Defenses, Stored, listed, locate_defenses
from robustbench_clo.plugins.registry import PluginIdentity, is_file_plugin
from robustbench_clo.plugins.usercode import names_file
from robustbench_clo.records.consistency import manifest_problems, record_problems
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.record import RecordArrays
from robustbench_clo.records.setup import Setup
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.devices import choose_device
from robustbench_clo.search.checks import UNKNOWN_TRAINING

UNCHECKED = "that the named attack made the edits, and its passes, convergence and times"
"""No replay can show these."""


@dataclass(frozen=True)
class Verdict:
    """The result of replaying one evaluation."""

    evaluation: str
    model: str
    dataset: str
    attack: str
    records: int
    successes: int
    problems: list[str]
    skipped: bool = False
    """True where the arguments match other evaluations in the folder, and not this one."""
    unchecked: list[str] = field(default_factory=list)
    """What reports show of this evaluation on its author's word alone."""


def verify(
    out: str | os.PathLike[str],
    model: str | nn.Module | None = None,
    dataset: Any = None,
    *,
    defense: Defenses | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str | None = None,
    progress: Progress = no_progress,
) -> list[Verdict]:
    """Replay every evaluation in a results folder. The other arguments replace what the folder names.

    Code from a `file.py` runs only if it is named here, never because the folder names it.
    """
    store = Store(out)
    manifests = {key: store.read_manifest(key) for key in store.manifest_keys()}
    if not manifests:
        raise CloBenchError(f"{out} holds no evaluations. Name the folder that `evaluate` was given as --out.")
    if checkpoint and model is None:
        raise CloBenchError("--checkpoint needs --model, to name its architecture.")
    spec = ModelSpec.parse(model).absolute()
    # A vision transformer's weights depend on the size that it is built for.
    network_at = cache(lambda size: None if model is None else load_model(spec, checkpoint, size))
    is_sized = spec.format not in ("object", "factory")
    networks = {key: network_at(manifest.setup.size if is_sized else None) for key, manifest in manifests.items()}
    chosen = _matching(manifests, networks, spec.location, dataset, defense)
    verdicts, refusals = [], []
    for key, manifest in manifests.items():
        count: Counter[str] = Counter()
        problems, unchecked = list(_contradictions(key, manifest, store)), [UNCHECKED] * (key in chosen)
        try:
            if key in chosen:
                setup = _setup(manifest, networks[key], dataset, defense)
                given_defense = defense if manifest.defense else None
                loaded = ModelSpec.parse(setup.model or networks[key])
                with open_task(setup, choose_device(device), loaded, dataset, given_defense) as task:
                    problems += _replay(task, manifest, store, count, progress)
                    problems += _false_names(task, manifest, spec if spec.name else loaded, unchecked)
        except CloBenchError as error:
            refusals += [] if problems else [error]
            problems += [f"Not replayed. {error}"]
        names = key, manifest.model, manifest.dataset, manifest.attack
        verdicts.append(Verdict(*names, count["records"], count["successes"], problems, key not in chosen, unchecked))
    if len(refusals) == len(chosen):
        raise refusals[0]
    return verdicts


def _contradictions(key: str, manifest: Manifest, store: Store) -> Iterator[str]:
    try:
        with explained("It is damaged"):
            if key != manifest.key:
                yield "Its units are not those under which it was stored."
            yield from manifest_problems(manifest)
            for unit in manifest.units:
                if (table := store.read_table(unit.key, RecordArrays.COLUMNS)) is not None:
                    yield from record_problems(manifest, unit, RecordArrays.of(table, len(manifest.budgets)))
    except CloBenchError as error:
        yield str(error)


def _matching(
    manifests: dict[str, Manifest], networks: dict[str, nn.Module | None], spec: str | None, dataset: Any, defense: Any
) -> set[str]:
    """The evaluations that the arguments mean. An argument that matches none narrows nothing, so the replay fails."""
    weights, code = cache(weights_digest), cache(lambda network: code_digest(network, spec))
    tests: list[Callable[[Manifest, Any], bool]] = []
    if None not in networks.values():
        tests += [lambda manifest, network: weights(network) == manifest.weights_digest]
        # Releases before 0.7.0 hashed the code otherwise.
        tests += [lambda manifest, network: manifest.converges is None or code(network) == manifest.code_digest]
    if defense is not None:
        given = _without_state(Chain.load(defense).identity)
        tests += [lambda manifest, _: _without_state(manifest.identity.defense) == given]
    if place := locate_dataset(dataset):
        tests += [lambda manifest, _: manifest.setup.dataset == place]
        tests += [lambda manifest, _: Path(manifest.setup.dataset or "").name == Path(place).name]
        tests += [lambda manifest, _: not Path(manifest.setup.dataset or "").exists()]  # it has moved
    chosen = set(manifests)
    for test in tests:
        chosen = {key for key in chosen if test(manifests[key], networks[key])} or chosen
    return chosen


def _without_state(defenses: Sequence[PluginIdentity]) -> list[PluginIdentity]:
    return [each.model_copy(update={"state": ""}) for each in defenses]


def _setup(manifest: Manifest, network: nn.Module | None, dataset: Any, defense: Any) -> Setup:
    stored = manifest.setup
    update: dict[str, Stored] = {}
    if network is not None:
        update["model"] = update["checkpoint"] = None
    elif stored.model is None or names_file(stored.model):
        raise _unnamed(
            "model", stored.model and stored.model + f" --checkpoint {stored.checkpoint}" * bool(stored.checkpoint)
        )
    if manifest.defense and defense is not None:
        update["defense"] = locate_defenses(defense)
    elif (manifest.defense or stored.defense) and (
        not stored.defense or any(map(is_file_plugin, listed(stored.defense)))
    ):
        raise _unnamed("defense", " --defense ".join(listed(stored.defense)) or None)
    if dataset is not None:
        update["dataset"] = locate_dataset(dataset)
    elif stored.dataset is None:
        raise _unnamed("dataset", None)
    return stored.model_copy(update=update)


def _unnamed(kind: str, spec: str | None) -> CloBenchError:
    if spec is None:
        return CloBenchError(f"These results were made with a {kind} given as a Python object. Give it with --{kind}.")
    return CloBenchError(
        f"These results were made with the {kind} {spec}, and code runs only when you name it. "
        f"If you trust that file, add --{kind} {spec}"
    )


def _replay(task: Task, manifest: Manifest, store: Store, count: Counter[str], progress: Progress) -> Iterator[str]:
    if weights_digest(task.network) != manifest.weights_digest:
        yield "It was made with other weights than this model has."
        return
    groups = [unit.indices for unit in manifest.units]
    if [row for group in groups for row in group] != list(task.labels):
        cause = "The model lacks its trained_on.safetensors" if task.may_be_trained_on else "The data set has changed"
        yield f"{cause}: it gives other rows."
        return
    fingerprints: dict[int, int] = {}
    batches = replace(task, image_set=with_fingerprints(task.image_set, fingerprints)).batches(groups)
    for done, (unit, batch) in enumerate(zip(manifest.units, batches, strict=True)):
        progress(manifest.attack, done / len(groups))
        where = f"Images {unit.indices[0]} to {unit.indices[-1]}"
        records = store.read_records(unit.key)
        if batch.digest() != unit.images_digest:
            yield f"{where}: the images or their labels have changed."
        elif records is None:
            yield f"{where}: the records are unfinished or damaged. Run the evaluation again to finish them."
        elif [(record.budget, record.index, record.label) for record in records] != [
            (budget, *image)
            for budget in manifest.budgets
            for image in zip(unit.indices, batch.labels.tolist(), strict=True)
        ]:
            yield f"{where}: the records do not match the images, labels and budgets."
        else:
            count.update(records=len(records), successes=sum(record.broken for record in records))
            yield from disagreements(task, batch, records, manifest.vote_seeds, TO_VERIFY)
    progress(manifest.attack, 1)
    yield from _false_facts(task, manifest, list(fingerprints.values()))


def _false_facts(task: Task, manifest: Manifest, fingerprints: list[int]) -> Iterator[str]:
    facts = facts_of(task, fingerprints)
    if manifest.converges is not None and manifest.source is None:
        facts["flags"] = task.flags
    if manifest.converges is None or UNKNOWN_TRAINING in (*task.flags, *manifest.flags):
        # Earlier releases knew fewer names, and the fingerprints may have been deleted or restored since.
        facts = {name: value for name, value in facts.items() if name not in ("class_names", "trained_on", "flags")}
    for name, value in facts.items():
        is_stored = manifest.converges is not None or getattr(manifest, name)
        if is_stored and getattr(manifest, name) != value:
            yield f"Its {name} is not that of this model and these images."


def _false_names(task: Task, manifest: Manifest, spec: ModelSpec, unchecked: list[str]) -> Iterator[str]:
    """A private model or data set may have been renamed since, so its name is noted as `unchecked`."""
    setup = manifest.setup
    if manifest.model != name_of(task.network, spec):
        from_setup = setup.model is None or manifest.model.startswith(Path(setup.model).name)
        if is_published(manifest.model) or not from_setup:
            yield f"It names the model {manifest.model}, and this one is {name_of(task.network, spec)}."
    if not is_published(spec.name):
        unchecked.append("the model's name")
    claimed = manifest.dataset.removesuffix(UNSEEN)
    stored_as = "/".join(filter(None, (Path(setup.dataset or "").name, setup.split)))
    if manifest.dataset != task.image_set.name and setup.dataset and claimed != stored_as:
        yield f"It names the data set {manifest.dataset}, and this one is {task.image_set.name}."
    if not (task.image_set.is_published and manifest.dataset == task.image_set.name):
        unchecked.append("the data set's name")
    if [each.name for each in task.defense.identity] != [each.name for each in manifest.identity.defense]:
        unchecked.append("the defense's name")
    if manifest.converges is None or UNKNOWN_TRAINING in (*task.flags, *manifest.flags):
        unchecked.append("its flags, class names and number of training images")
    if manifest.source:
        unchecked.append("the source of the transfer")
