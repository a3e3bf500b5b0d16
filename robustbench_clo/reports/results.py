"""Finds the evaluations in folders, and reads each one's records once."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import digest_of, key_of
from robustbench_clo.core.threats import threat_of
from robustbench_clo.core.types import Progress
from robustbench_clo.records.consistency import STANDARD, manifest_problems, record_problems
from robustbench_clo.records.descriptions import Description
from robustbench_clo.records.manifest import Manifest, Unit
from robustbench_clo.records.record import RecordArrays
from robustbench_clo.records.scores import Row, summarise
from robustbench_clo.records.store import Store
from robustbench_clo.reports.board_file import BoardFile
from robustbench_clo.reports.matching import Matcher
from robustbench_clo.reports.metrics import MetricCounts, Metrics

PROGRESS_ABOVE = 100
"""Progress is reported only if there are more evaluations to read than this."""


class StoredEvaluation(NamedTuple):
    store: Store
    manifest: Manifest
    from_study: Description = Description()
    """What a study calls the model, and the key of its arm."""


@dataclass(frozen=True, eq=False)
class Result:
    """One evaluation at one budget. Its arrays have a value for each image, in an order that equal `pairing`s share."""

    store: Store
    manifest: Manifest
    description: Description
    """What a study or the folder's board.toml says of the model."""
    classifier: str
    """A key of the model with its defenses, preprocessing and label map, which does not depend on their names."""
    images: str
    """A key of the images, their classes and their size."""
    pairing: str
    row: Row
    correct: NDArray[np.bool_]
    robust: NDArray[np.bool_]
    certified: NDArray[np.bool_]
    edit_pixels: NDArray[np.int64]
    edit_sides: NDArray[np.int64]
    """The side of the smallest square around each edit."""
    found_at: NDArray[np.float64]
    clean: Metrics
    attacked: Metrics

    @cached_property
    def region(self) -> str:
        """A key of the pixels that may change, which is empty for the whole image."""
        region = self.manifest.region
        return digest_of(region.mask) if region else ""  # its stored text depends on the build of zlib

    @cached_property
    def scenario(self) -> str:
        """A key of the images, the region and the kind of threat, pixels or a patch. All budgets share it."""
        return key_of(self.images, self.row.threat + self.region)

    @property
    def pixels(self) -> int:
        return int(self.row.budget) if self.row.side is None else self.row.side**2

    @property
    def earlier_budgets(self) -> tuple[int, ...]:
        """The smaller budgets of the same run, in pixels. Their best edits gave this search a head start."""
        budgets = self.manifest.budgets[: self.manifest.budgets.index(str(self.row.budget))]
        return tuple(threat_of(budget, self.manifest.framing.size).count for budget in budgets)

    @property
    def is_standard(self) -> bool:
        return self.manifest.identity.attack.name == STANDARD and not self.manifest.identity.attack.code


class ImpossibleResult(CloBenchError):
    """The stored files contradict each other, so no run can have written them."""


def find_evaluations(folders: Sequence[str | os.PathLike[str]]) -> list[StoredEvaluation]:
    """Find the stored evaluations in these folders, at any depth."""
    found: dict[tuple[Path, str], StoredEvaluation] = {}
    for folder in (Path(each).expanduser() for each in folders):
        stores = [Store(path.parent) for path in sorted(folder.rglob("evaluations"))]
        if not (keys := [(store, key) for store in stores for key in store.manifest_keys()]):
            raise CloBenchError(f"{folder} holds no evaluations. Name a folder that `evaluate` was given as --out.")
        found |= {(store.root.resolve(), key): StoredEvaluation(store, store.read_manifest(key)) for store, key in keys}
    return list(found.values())


def read_results(evaluations: Sequence[StoredEvaluation], progress: Progress) -> tuple[list[Result], list[str]]:
    """The results, and a note on each evaluation that is left out. One that is in several folders counts once."""
    finished = [each for each in evaluations if each.store.is_finished(each.manifest)]
    keys, results = {each.manifest.key for each in finished}, dict[tuple[str, str], list[Result]]()
    unfinished = {each.manifest.key: each.manifest for each in evaluations if each.manifest.key not in keys}
    notes = [f"Left out, since it is unfinished: {each.model} under {each.attack}." for each in unfinished.values()]
    if not finished:
        raise CloBenchError("No evaluation is finished. Run the `evaluate` commands again.")
    matcher, board_file = Matcher([each.manifest for each in finished]), cache(BoardFile.read)
    for done, evaluation in enumerate(finished):
        if len(finished) > PROGRESS_ABOVE:
            progress("Reading records", done / len(finished))
        store, manifest, from_study = evaluation
        description = store.read_description(manifest.key).updated(from_study)
        description = board_file(store.root).completed(description, manifest)
        what = f"{manifest.model} under {manifest.attack}"
        try:
            with explained(f"The records of {what} in {store.root} are damaged"):
                found = _read(store, manifest, description, matcher)
            results.setdefault((manifest.key, found[0].classifier), found)
        except ImpossibleResult as error:
            notes.append(f"Left out, since no run could have stored it: {what}. {error}")
    if not results:
        raise CloBenchError(notes[-1])
    return [*found for found in results.values()], notes


def _read(store: Store, manifest: Manifest, description: Description, matcher: Matcher) -> list[Result]:
    counts: list[MetricCounts] = []
    columns: dict[str, list[NDArray[Any]]] = defaultdict(list)

    def counted(unit: Unit, arrays: RecordArrays) -> RecordArrays:
        _refuse(record_problems(manifest, unit, arrays))
        scores = np.concatenate([arrays.clean_scores[:1], arrays.attacked_scores])
        if not counts:
            counts.append(MetricCounts(len(scores), scores.shape[2]))
        counts[0].add(scores, arrays.label[0])
        kept = {"robust": arrays.robust, "certified": arrays.certified.astype(bool)}
        kept |= {"correct": arrays.clean_correct[0], "found_at": arrays.found_at.astype(float)}
        kept |= zip(("pixels", "sides"), arrays.extents(manifest.framing.size[1]), strict=True)
        for name, values in (kept | {"labels": arrays.label[0], "top_scores": scores[0].max(1)}).items():
            columns[name].append(values)
        return arrays

    _refuse(manifest_problems(manifest))
    rows = summarise(manifest, map(counted, manifest.units, store.arrays(manifest), strict=True))
    clean, *attacked = counts[0].metrics()
    images = matcher.images(manifest)
    values = {name: np.concatenate(parts, -1)[..., images.order] for name, parts in columns.items()}
    signature = store.signature(manifest.identity.model)
    classifier = matcher.classifier(manifest, signature, images, values["labels"], values["top_scores"])
    shared = store, manifest, description, classifier, images.with_classes(values["labels"]), images.pairing
    by_budget = [values[name] for name in ("robust", "certified", "pixels", "sides", "found_at")]
    return [
        Result(*shared, row, values["correct"], robust, certified, pixels, sides, found_at, clean, metrics)
        for row, metrics, robust, certified, pixels, sides, found_at in zip(rows, attacked, *by_budget, strict=True)
    ]


def _refuse(problems: Iterable[str]) -> None:
    for problem in problems:
        raise ImpossibleResult(problem)
