"""`verify`: replays stored edits against the model, trusting nothing that the records say."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_clo.chains import Chain, Defenses, Stored, listed
from robustbench_clo.consistency import manifest_problems, record_problems
from robustbench_clo.data.seen import recording
from robustbench_clo.engine import choose_device
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models import load_model, name_of
from robustbench_clo.models.identity import code_digest, weights_digest
from robustbench_clo.models.pretrained import is_published
from robustbench_clo.planning import facts_of
from robustbench_clo.protocols import Progress
from robustbench_clo.recipe import Recipe, locate, locate_dataset, locate_defenses
from robustbench_clo.records import Manifest, Outcomes
from robustbench_clo.registry import is_file_plugin
from robustbench_clo.replay import TO_VERIFY, disagreements
from robustbench_clo.store import Store
from robustbench_clo.task import UNKNOWN_TRAINING, UNSEEN, Task, open_task
from robustbench_clo.usercode import names_file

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
    progress: Progress = lambda stage, share: None,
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
    spec = locate(model)
    # A vision transformer's weights depend on the size that it is built for.
    network_at = cache(lambda size: None if model is None else load_model(spec or model, checkpoint, size))
    is_sized = spec and not names_file(spec)
    networks = {key: network_at(manifest.recipe.size if is_sized else None) for key, manifest in manifests.items()}
    chosen = _matching(manifests, networks, spec, dataset, defense)
    verdicts, refusals = [], []
    for key, manifest in manifests.items():
        count: Counter[str] = Counter()
        problems, unchecked = list(_contradictions(key, manifest, store)), [UNCHECKED] * (key in chosen)
        try:
            if key in chosen:
                recipe = _recipe(manifest, networks[key], dataset, defense)
                guard = defense if manifest.defense else None
                with open_task(recipe, choose_device(device), networks[key], dataset, guard) as task:
                    problems += _replay(task, manifest, store, count, progress)
                    problems += _false_names(task, manifest, spec or recipe.model, unchecked)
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
                if (table := store.read_table(unit.key, Outcomes.COLUMNS)) is not None:
                    yield from record_problems(manifest, unit, Outcomes.of(table, len(manifest.budgets)))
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
        given = _named(Chain.load(defense).identity)
        tests += [lambda manifest, _: _named(manifest.identity.get("defense")) == given]
    if place := locate_dataset(dataset):
        tests += [lambda manifest, _: manifest.recipe.dataset == place]
        tests += [lambda manifest, _: Path(manifest.recipe.dataset or "").name == Path(place).name]
        tests += [lambda manifest, _: not Path(manifest.recipe.dataset or "").exists()]  # it has moved
    chosen = set(manifests)
    for test in tests:
        chosen = {key for key in chosen if test(manifests[key], networks[key])} or chosen
    return chosen


def _named(defenses: Any) -> list[dict[str, str]]:
    return [{part: text for part, text in each.items() if part != "state"} for each in listed(defenses)]


def _recipe(manifest: Manifest, network: nn.Module | None, dataset: Any, defense: Any) -> Recipe:
    stored = manifest.recipe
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
    batches = replace(task, source=recording(task.source, fingerprints)).batches(groups)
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
            yield from disagreements(task, batch, records, manifest.jury_seeds, TO_VERIFY)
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


def _false_names(task: Task, manifest: Manifest, spec: str | None, unchecked: list[str]) -> Iterator[str]:
    """A private model or data set may have been renamed since, so its name is noted as `unchecked`."""
    recipe = manifest.recipe
    if manifest.model != name_of(task.network, spec):
        from_recipe = recipe.model is None or manifest.model.startswith(Path(recipe.model).name)
        if is_published(manifest.model) or not from_recipe:
            yield f"It names the model {manifest.model}, and this one is {name_of(task.network, spec)}."
    if not (spec and is_published(spec)):
        unchecked.append("the model's name")
    claimed = manifest.dataset.removesuffix(UNSEEN)
    stored_as = "/".join(filter(None, (Path(recipe.dataset or "").name, recipe.split)))
    if manifest.dataset != task.source.name and recipe.dataset and claimed != stored_as:
        yield f"It names the data set {manifest.dataset}, and this one is {task.source.name}."
    if not (task.source.is_published and manifest.dataset == task.source.name):
        unchecked.append("the data set's name")
    names = [each["name"] for each in listed(task.defense.identity)]
    if names != [each["name"] for each in listed(manifest.identity.get("defense"))]:
        unchecked.append("the defense's name")
    if manifest.converges is None or UNKNOWN_TRAINING in (*task.flags, *manifest.flags):
        unchecked.append("its flags, class names and number of training images")
    if manifest.source:
        unchecked.append("the source of the transfer")
