"""`verify` replays stored edits against the model, and trusts nothing that the records say."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.types import PathLike, Progress, no_progress
from robustbench_clo.data.catalog import locate_dataset
from robustbench_clo.data.seen import with_fingerprints
from robustbench_clo.evaluation.opening import network_of, open_task
from robustbench_clo.evaluation.planning import facts_of
from robustbench_clo.evaluation.replay import TO_VERIFY, disagreements
from robustbench_clo.evaluation.task import UNSEEN, Task
from robustbench_clo.models.identity import code_digest, weights_digest
from robustbench_clo.models.loading import name_of
from robustbench_clo.models.pretrained import is_published
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.plugins.chains import Chain, Defenses, Stored, listed, locate_defenses
from robustbench_clo.plugins.registry import PluginIdentity, is_file_plugin
from robustbench_clo.records.consistency import manifest_problems, record_problems
from robustbench_clo.records.images import images_of, replay_setup
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.record import RecordArrays
from robustbench_clo.records.setup import Setup
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.devices import choose_device
from robustbench_clo.search.checks import UNKNOWN_TRAINING
from robustbench_clo.slicing.candidates import AUTOMATIC

UNCHECKED = "that the named attack made the edits, and its passes, convergence and times"
"""The claims that no replay can confirm."""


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
    """A sentence for each check that failed. The evaluation is verified if there is none and it is not skipped."""
    skipped: bool = False
    """True if this evaluation was not replayed, because the arguments match only others in the folder."""
    unchecked: list[str] = field(default_factory=list)
    """The claims about this evaluation that reports show, but that could not be checked."""


def verify(
    out: str | os.PathLike[str],
    model: Any = None,
    dataset: Any = None,
    *,
    defense: Defenses | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    only: str | None = None,
    device: str | None = None,
    progress: Progress = no_progress,
) -> list[Verdict]:
    """Check the evaluations in a results folder by running their stored edits through the model again.

    The model, data set and defense default to those that the folder names. If one is given, only the evaluations that
    match it are replayed. A `file.py` or `file.pt2` is loaded only if it is named here, since it can run code.

    Args:
        out: The results folder that `evaluate` wrote.
        model: The model, in any form that `evaluate` takes, or a list of several.
        dataset: The data set, if it has moved or was a Python object.
        defense: The defense or defenses, if they came from a file or were Python objects.
        checkpoint: The weights to load into `model`.
        only: The start of one evaluation's key, as its verdict and the leaderboard show it. The others are left out.
        device: "cpu", "cuda" or "cuda:N". The default is CUDA if it is present.
        progress: A function that is called with the current step and the share of it that is done.

    Returns:
        One verdict for each evaluation in the folder.

    Raises:
        CloBenchError: No evaluation could be replayed.

    Example:
        >>> verdicts = verify("runs")
        >>> all(not verdict.problems and not verdict.skipped for verdict in verdicts)
        True
    """
    if isinstance(model, list | tuple):
        options: dict[str, Any] = {"defense": defense, "checkpoint": checkpoint, "device": device, "progress": progress}
        options["only"] = only
        tries = zip(*(verify(out, each, dataset, **options) for each in model or [None]), strict=True)
        return [max(each, key=lambda verdict: (bool(verdict.problems), not verdict.skipped)) for each in tries]
    store = Store(out)
    manifests = {key: store.read_manifest(key) for key in store.manifest_keys()}
    if not manifests:
        raise CloBenchError(f"{out} holds no evaluations. Name the folder that `evaluate` was given as --out.")
    if only and not (manifests := {key: each for key, each in manifests.items() if key.startswith(only)}):
        raise CloBenchError(f"{out} holds no evaluation whose key starts with {only}. Leave out --only.")
    if checkpoint and model is None:
        raise CloBenchError("--checkpoint needs --model, to name its architecture.")
    spec = ModelSpec.parse(model).absolute()
    networks = dict.fromkeys(manifests) if model is None else _networks(manifests, spec, checkpoint)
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
                images = dataset
                if setup.by_content:
                    images = images_of(store, manifest, dataset)
                    setup = replay_setup(setup, images, store.first_budget(manifest, "label"))
                with open_task(setup, choose_device(device), loaded, images, given_defense, replays=True) as task:
                    problems += _replay(task, manifest, store, count, progress)
                    problems += _wrong_names(task, manifest, spec if spec.name else loaded, unchecked)
        except CloBenchError as error:
            refusals += [] if problems else [error]
            problems += [f"Not replayed. {error}"]
        names = key, manifest.model, manifest.dataset, manifest.attack
        verdicts.append(Verdict(*names, count["records"], count["successes"], problems, key not in chosen, unchecked))
    if len(refusals) == len(chosen):
        raise refusals[0]
    return verdicts


def _networks(manifests: dict[str, Manifest], spec: ModelSpec, checkpoint: PathLike | None) -> dict[str, Any]:
    """Load the caller's model for each evaluation, with the size and normalisation that it was made with."""
    # The weights of a vision transformer, and the graph of an export, depend on the size that it is built for.
    is_sized = spec.format != "factory" and not isinstance(spec.given, nn.Module)
    loaded: dict[object, nn.Module] = {}
    networks = {}
    for key, manifest in manifests.items():
        setup = manifest.setup.model_copy(update={"checkpoint": checkpoint})
        size = manifest.framing.upscale or manifest.framing.size
        settings = (setup.size, size) if is_sized else None, setup.normalisation, setup.reads_normalisation
        if settings not in loaded:
            loaded[settings] = network_of(setup, spec, size)
        networks[key] = loaded[settings]
    return networks


def _contradictions(key: str, manifest: Manifest, store: Store) -> Iterator[str]:
    """Yield the problems that show in the stored files alone, without running the model."""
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
    """Return the keys of the evaluations that match the arguments.

    An argument that matches none rules none out, so that the replay fails and says why.
    """
    weights, code = cache(weights_digest), cache(lambda network: code_digest(network, spec))
    filters: list[Callable[[Manifest, Any], bool]] = []
    if None not in networks.values():
        filters += [lambda manifest, network: weights(network) == manifest.weights_digest]
        # Manifests from before 0.7.0 have no `converges`, and their code digest was computed differently.
        filters += [lambda manifest, network: manifest.converges is None or code(network) == manifest.code_digest]
    if defense is not None:
        given = _without_state(Chain.load(defense).identity)
        filters += [lambda manifest, _: _without_state(manifest.identity.defense) == given]
    if place := locate_dataset(dataset):
        filters += [lambda manifest, _: manifest.setup.dataset == place]
        filters += [lambda manifest, _: Path(manifest.setup.dataset or "").name == Path(place).name]
        filters += [lambda manifest, _: not Path(manifest.setup.dataset or "").exists()]  # it has moved
    chosen = set(manifests)
    for matches in filters:
        chosen = {key for key in chosen if matches(manifests[key], networks[key])} or chosen
    return chosen


def _without_state(defenses: Sequence[PluginIdentity]) -> list[PluginIdentity]:
    return [each.model_copy(update={"state": ""}) for each in defenses]


def _setup(manifest: Manifest, network: nn.Module | None, dataset: Any, defense: Any) -> Setup:
    """Return the stored setup with the caller's replacements. Code in a file must be named by the caller."""
    stored = manifest.setup
    update: dict[str, Stored] = {}
    if network is not None:
        update["model"] = update["checkpoint"] = None
    elif stored.model and stored.model.startswith("./") and not Path(stored.model.partition(":")[0]).exists():
        raise CloBenchError(f"These results were made with {stored.model}. Name your copy of it with --model.")
    elif stored.model is None or ModelSpec.parse(stored.model).runs_code:
        checkpoint = f" --checkpoint {stored.checkpoint}" if stored.checkpoint else ""
        raise _must_be_named("model", stored.model and stored.model + checkpoint)
    defenses = listed(stored.defense)
    if manifest.defense and defense is not None:
        # A volumizer without options stands for the one that was chosen.
        chosen = next((each for each in defenses if each.startswith(f"{AUTOMATIC}:")), AUTOMATIC)
        update["defense"] = locate_defenses([chosen if each == AUTOMATIC else each for each in listed(defense)])
    elif (manifest.defense and not defenses) or any(map(is_file_plugin, defenses)):
        raise _must_be_named("defense", " --defense ".join(defenses) or None)
    if dataset is not None:
        update["dataset"] = locate_dataset(dataset)
    elif stored.dataset is None:
        raise _must_be_named("dataset", None)
    return stored.model_copy(update=update)


def _must_be_named(kind: str, spec: str | None) -> CloBenchError:
    if spec is None:
        return CloBenchError(f"These results were made with a {kind} given as a Python object. Give it with --{kind}.")
    return CloBenchError(
        f"These results were made with the {kind} {spec}, and code runs only when you name it. "
        f"If you trust that file, add --{kind} {spec}"
    )


def _replay(task: Task, manifest: Manifest, store: Store, count: Counter[str], progress: Progress) -> Iterator[str]:
    """Yield the problems that a replay finds, and add the replayed records and successes to `count`."""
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
        records, images = store.read_records(unit.key), list(zip(unit.indices, batch.labels.tolist(), strict=True))
        expected = [(budget, index, label) for budget in manifest.budgets for index, label in images]
        if batch.digest() != unit.images_digest:
            yield f"{where}: the images or their labels have changed."
        elif records is None:
            yield f"{where}: the records are unfinished or damaged. Run the evaluation again to finish them."
        elif [(record.budget, record.index, record.label) for record in records] != expected:
            yield f"{where}: the records do not match the images, labels and budgets."
        else:
            count.update(records=len(records), successes=sum(record.broken for record in records))
            yield from disagreements(task, batch, records, manifest.vote_seeds, manifest.region, TO_VERIFY)
    progress(manifest.attack, 1)
    yield from _wrong_facts(task, manifest, list(fingerprints.values()))


def _wrong_facts(task: Task, manifest: Manifest, fingerprints: list[int]) -> Iterator[str]:
    """Yield a problem for each field of the manifest that differs from its recomputed value."""
    facts = facts_of(task, fingerprints)
    if manifest.setup.by_content:
        del facts["images_key"], facts["class_names"]  # another copy may number and name its classes differently
    if manifest.converges is not None and manifest.source is None:
        facts["flags"] = task.flags
    if manifest.converges is None or UNKNOWN_TRAINING in (*task.flags, *manifest.flags):
        # Releases before 0.7.0 knew fewer class names, and trained_on.safetensors may have been deleted or restored.
        facts = {name: value for name, value in facts.items() if name not in ("class_names", "trained_on", "flags")}
    for name, value in facts.items():
        is_stored = manifest.converges is not None or getattr(manifest, name)
        if is_stored and getattr(manifest, name) != value:
            yield f"Its {name} is not that of this model and these images."


def _wrong_names(task: Task, manifest: Manifest, spec: ModelSpec, unchecked: list[str]) -> Iterator[str]:
    """Yield a problem if the manifest misnames the model or the data set.

    A private one may have been renamed, so its name is added to `unchecked` instead, with the other claims that cannot
    be checked.
    """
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
    if setup.by_content:
        unchecked.append("the classes' names")
    if manifest.source:
        unchecked.append("the source of the transfer")
