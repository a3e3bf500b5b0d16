"""`verify`: replays stored edits against the model, trusting nothing that the records say."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_clo.chains import Chain, Defenses, Stored, listed
from robustbench_clo.engine import choose_device
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models import load_model
from robustbench_clo.models.identity import code_digest, weights_digest
from robustbench_clo.offers import certificates
from robustbench_clo.protocols import Progress
from robustbench_clo.recipe import Recipe, locate, locate_dataset, locate_defenses
from robustbench_clo.records import Manifest, Record, edits_of
from robustbench_clo.referee import referee_for
from robustbench_clo.store import Store
from robustbench_clo.task import Batch, Task, open_task
from robustbench_clo.threats import parse_budgets, threat_of
from robustbench_clo.usercode import names_file

TOLERANCE = 1e-3
"""How far a replayed logit may lie from the stored one, as a share of the largest."""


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
    size = next((manifest.recipe.size for manifest in manifests.values() if manifest.recipe.checkpoint), None)
    network = None if model is None else load_model(locate(model) or model, checkpoint, size)
    chosen = _matching(manifests, network, locate(model), dataset, defense)
    verdicts, refusals = [], []
    for key, manifest in manifests.items():
        count: Counter[str] = Counter()
        problems = []
        try:
            if key in chosen:
                recipe, guard = _recipe(manifest, network, dataset, defense), defense if manifest.defense else None
                with open_task(recipe, choose_device(device), network, dataset, guard) as task:
                    problems = list(_replay(task, manifest, store, count, progress))
        except CloBenchError as error:
            refusals.append(error)
            problems = [f"Not replayed. {error}"]
        names = key, manifest.model, manifest.dataset, manifest.attack
        verdicts.append(Verdict(*names, count["records"], count["successes"], problems, key not in chosen))
    if len(refusals) == len(chosen):
        raise refusals[0]
    return verdicts


def _matching(
    manifests: dict[str, Manifest], network: nn.Module | None, spec: str | None, dataset: Any, defense: Any
) -> set[str]:
    """The evaluations that the arguments mean. An argument that matches none narrows nothing, so the replay fails."""
    wanted: list[tuple[object, Callable[[Manifest], object]]] = []
    if network is not None:
        wanted += [(weights_digest(network), attrgetter("weights_digest"))]
        wanted += [(code_digest(network, spec), attrgetter("code_digest"))]
    if defense is not None:
        wanted += [(Chain.load(defense).identity, lambda manifest: manifest.identity["defense"])]
    if place := locate_dataset(dataset):
        wanted += [(place, attrgetter("recipe.dataset"))]
        wanted += [(Path(place).name, lambda manifest: Path(manifest.recipe.dataset or "").name)]
        wanted += [(False, lambda manifest: Path(manifest.recipe.dataset or "").exists())]  # it has moved
    chosen = set(manifests)
    for value, stored in wanted:
        chosen = {key for key in chosen if stored(manifests[key]) == value} or chosen
    return chosen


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
    elif (manifest.defense or stored.defense) and (not stored.defense or any(map(names_file, listed(stored.defense)))):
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
        yield "The data set has changed: it gives other rows."
        return
    for done, (unit, batch) in enumerate(zip(manifest.units, task.batches(groups), strict=True)):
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
            yield from _replay_unit(task, batch, records, manifest.jury_seeds)
    progress(manifest.attack, 1)


def _replay_unit(task: Task, batch: Batch, records: Sequence[Record], jury_seeds: Sequence[int]) -> Iterator[str]:
    referee = referee_for(task.original, batch.images, batch.labels, None, jury_seeds)
    rows = torch.arange(len(batch.labels))
    for start in range(0, len(records), len(rows)):
        stage = records[start : start + len(rows)]
        try:
            with explained("An edit cannot be read"):
                (budget,) = parse_budgets(stage[0].budget)
                threat = threat_of(budget, task.framing.size)
                attacked = referee.judge(rows, edits_of(stage), threat)
        except CloBenchError as error:
            yield f"Images {stage[0].index} to {stage[-1].index}: {error}"
            continue
        claimed = any(record.certified for record in stage)
        proofs = certificates(task.certifier if claimed else None, task.original, referee, [threat])
        for row, record in enumerate(stage):
            if record.certified and not (proofs and proofs[threat][row]):
                yield f"Image {record.index}, budget {record.budget}: the model does not give the stored certificate."
            elif not _agree(record.clean_scores, referee.clean_logits[row]):
                yield f"Image {record.index}: the model's clean scores differ from the stored ones."
            elif not _agree(record.attacked_scores, attacked[row]):
                yield f"Image {record.index}, budget {record.budget}: the edit does not give the stored scores."


def _agree(stored: Any, replayed: Tensor) -> bool:
    scores = replayed.numpy()
    if np.shape(stored) != scores.shape or stored.argmax() != scores.argmax():
        return False
    return bool(np.abs(stored - scores).max() <= TOLERANCE * np.abs(scores).max())
