"""Finds the evaluations in folders, and reads each one's records once."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.files import key_of
from robustbench_clo.protocols import Progress
from robustbench_clo.records import Manifest, Outcomes
from robustbench_clo.reports.metrics import Metrics, Tally
from robustbench_clo.scores import Row, summarise
from robustbench_clo.store import Store, same_logits
from robustbench_clo.threats import threat_of

STANDARD = "standard"
QUICKLY_READ = 100


class Evaluation(NamedTuple):
    store: Store
    manifest: Manifest
    alias: str = ""
    """What a study calls the model."""
    variant: int = 0
    """Which of the models it is that folders know by one key, though their logits differ."""


@dataclass(frozen=True, eq=False)
class Result:
    """One evaluation at one budget."""

    store: Store
    manifest: Manifest
    alias: str
    variant: int
    row: Row
    robust: NDArray[np.bool_]
    """For each image."""
    clean: Metrics
    attacked: Metrics

    @cached_property
    def classifier(self) -> str:
        """The same for equal weights, code, defenses, preprocessing and label map, whatever their names."""
        parts = [self.manifest.identity.get(part) for part in ("model", "defense", "framing")]
        return key_of(parts, self.variant, self.manifest.recipe.label_map)

    @cached_property
    def field(self) -> str:
        """The same for all results on these images, at this size, and under this kind of threat."""
        manifest = self.manifest
        images = manifest.images_key or [unit.images_digest for unit in manifest.units]
        return key_of(images, manifest.framing.size, self.row.threat, self.row.restricted_classes)

    @property
    def pixels(self) -> int:
        return int(self.row.budget) if self.row.side is None else self.row.side**2

    @property
    def head_start(self) -> tuple[int, ...]:
        """The pixels of the smaller budgets in its run, whose searches it goes on from."""
        budgets = self.manifest.budgets[: self.manifest.budgets.index(str(self.row.budget))]
        return tuple(threat_of(budget, self.manifest.framing.size).count for budget in budgets)

    @property
    def is_standard(self) -> bool:
        attack = self.manifest.identity.get("attack")
        return isinstance(attack, dict) and attack.get("name") == STANDARD and "source" not in attack


def find_evaluations(folders: Sequence[str | os.PathLike[str]]) -> list[Evaluation]:
    """In these folders and below. An evaluation that several hold counts once, and a finished copy comes first."""
    found: dict[tuple[str, int], Evaluation] = {}
    signatures: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    for folder in (Path(each).expanduser() for each in folders):
        stores = [Store(path.parent) for path in sorted(folder.rglob("evaluations"))]
        if not (keys := [(store, key) for store in stores for key in store.manifest_keys()]):
            raise CloBenchError(f"{folder} holds no evaluations. Name a folder that `evaluate` was given as --out.")
        for store, key in keys:
            manifest = store.read_manifest(key)
            model = str(manifest.identity.get("model"))
            variant = _variant(signatures[model], store.signature(model))
            if (key, variant) not in found or store.is_finished(manifest):
                found[key, variant] = Evaluation(store, manifest, variant=variant)
    return list(found.values())


def _variant(known: list[NDArray[np.float64]], signature: NDArray[np.float64] | None) -> int:
    if signature is None:
        return 0
    if not any(same_logits(each, signature) for each in known):
        known.append(signature)
    return next(number for number, each in enumerate(known) if same_logits(each, signature))


def read_results(evaluations: Sequence[Evaluation], progress: Progress) -> list[Result]:
    results = []
    for done, evaluation in enumerate(evaluations):
        if len(evaluations) > QUICKLY_READ:
            progress("Reading records", done / len(evaluations))
        store, manifest, *_ = evaluation
        with explained(f"The records of {manifest.model} under {manifest.attack} in {store.root} are damaged"):
            results += _read(*evaluation)
    return results


def _read(store: Store, manifest: Manifest, alias: str, variant: int) -> list[Result]:
    tallies: list[Tally] = []
    robust = []

    def counted(unit: Outcomes) -> Outcomes:
        scores = np.concatenate([unit.clean_scores[:1], unit.attacked_scores])
        if not tallies:
            tallies.append(Tally(len(scores), scores.shape[2]))
        tallies[0].add(scores, unit.label[0])
        robust.append(unit.robust)
        return unit

    rows = summarise(manifest, map(counted, store.outcomes(manifest)))
    clean, *attacked = tallies[0].metrics()
    return [
        Result(store, manifest, alias, variant, row, kept, clean, metrics)
        for row, kept, metrics in zip(rows, np.concatenate(robust, 1), attacked, strict=True)
    ]
