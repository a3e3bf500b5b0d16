"""`evaluate --board` scores a model on a board's own images, budgets and effort."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.threats import Kind, Threat, kind_of, parse_budgets, threat_of
from robustbench_clo.core.types import Budgets, no_progress
from robustbench_clo.data.catalog import locate_dataset, refuse_inside
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.evaluation.api import Job, open_job
from robustbench_clo.evaluation.report import ModelReport
from robustbench_clo.plugins.chains import listed
from robustbench_clo.records.consistency import STANDARD
from robustbench_clo.records.images import images_of
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.publishing import without_paths
from robustbench_clo.reports.api import publish
from robustbench_clo.reports.options import ReportOptions
from robustbench_clo.reports.report import Report
from robustbench_clo.reports.results import StoredEvaluation, find_evaluations
from robustbench_clo.search.protocols import Traits, load_attack

SET_BY_BOARD = "limit", "region", "restrict_classes"


def join(options: ReportOptions, models: Sequence[Any]) -> Report:
    """Score each model as the board's rows were scored, and rank it among them."""
    if options.report:
        raise CloBenchError("--report is a page on one run. For the board's page, use `leaderboard --out FILE.html`.")
    place = Path(str(options.board)).expanduser()
    for name in (name for name in SET_BY_BOARD if getattr(options, name) is not getattr(ReportOptions, name)):
        raise CloBenchError(f"--board sets the images and the threat. Leave out --{name.replace('_', '-')}.")
    if place.is_file() and place.absolute().parent.name != "evaluations":
        raise CloBenchError(f"--board {place} is neither a board's folder nor a file in its evaluations folder.")
    folder = place.absolute().parent.parent if place.is_file() else place
    board = find_evaluations([folder])
    if options.out and Path(options.out).expanduser().resolve() == folder.resolve() and _is_published(board):
        raise CloBenchError(f"Choose another --out than the board. `leaderboard --publish {folder}` adds a row to it.")
    patterns = [each for each in board if each.manifest.key == place.stem] if place.is_file() else board
    if not (patterns and place.is_file() and options.attack):
        patterns = _usual(patterns, _threats(options), place, needs_version=options.attack is None)
    is_further_attack = options.attack or options.queries not in (None, *(each.manifest.queries for each in patterns))
    if options.budget is not None and not is_further_attack:
        patterns = _with_budgets(patterns, options.budget)
    if len(patterns) * len(models) > 1 and options.save_examples:
        raise CloBenchError("--save-examples fits one run. Give one model, and choose one threat with --budget.")
    runs = []
    for pattern in patterns:
        if not pattern.manifest.image_keys:
            raise CloBenchError(f"{place} is from before release 0.7.0, and does not identify its images. Run it anew.")
        options.progress("Finding the board's images", 0)
        images = images_of(pattern.store, pattern.manifest, options.dataset, options.split)
        runs += [(replace(options, model=model), pattern, images) for model in models]
    for run in runs[1:]:  # so that a later run's mistake shows before the first attack
        with _opened(*run):
            pass
    reports = []
    for run in runs:
        with _opened(*run) as job:
            reports.append(job.run())
    return Report(reports, publish([*board, *_runs_of(reports)], [], None, 0, None, no_progress))


def _runs_of(reports: Sequence[ModelReport]) -> list[StoredEvaluation]:
    """These runs and earlier ones of their models, since what those broke counts towards the best known accuracy."""
    models = {manifest.identity.model for each in reports for manifest in each.manifests}
    stores = {each.store.root: each.store for each in reports}.values()
    stored = (StoredEvaluation(store, store.read_manifest(key)) for store in stores for key in store.manifest_keys())
    return [each for each in stored if each.manifest.identity.model in models]


def _with_budgets(patterns: Sequence[StoredEvaluation], budget: Budgets) -> list[StoredEvaluation]:
    """Those with exactly these budgets. A run's budgets share their edits, so fewer would flatter a model."""

    def threats(budgets: Budgets, manifest: Manifest) -> set[Threat]:
        return {threat_of(each, manifest.framing.size) for each in parse_budgets(budgets)}

    same = [
        each for each in patterns if threats(budget, each.manifest) == threats(each.manifest.budgets, each.manifest)
    ]
    if not same:
        choices = " or ".join(dict.fromkeys(",".join(each.manifest.budgets) for each in patterns))
        raise CloBenchError(
            f"A row with other budgets cannot be compared with the board's. Give --budget {choices}, or leave it out."
        )
    return same


def _is_published(board: Sequence[StoredEvaluation]) -> bool:
    return all(each.manifest == without_paths(each.manifest) for each in board)


def _threats(options: ReportOptions) -> list[Kind]:
    if options.budget is not None:
        return [kind_of(parse_budgets(options.budget)[0])]
    traits = [Traits.of(load_attack(attack).instance) for attack in listed(options.attack)]
    kinds: list[Kind] = ["pixels", "patch"]
    return [kind for kind in kinds if all(kind in each.threats for each in traits)]


def _usual(
    board: Sequence[StoredEvaluation], threats: Sequence[Kind], place: Path, needs_version: bool
) -> list[StoredEvaluation]:
    """For each threat, one evaluation for each way of running `standard` that the most models share."""
    version = load_attack(STANDARD).identity.version
    ranked = [each for each in board if _is_ranked(each)]
    if needs_version and ranked and not (ranked := [each for each in ranked if _version(each) == version]):
        raise CloBenchError(
            f"The rows in {place} were made with another version of {STANDARD} than this release's v{version}, so "
            "yours would not be ranked with them. Install the board's release, or get a newer board."
        )
    chosen = []
    for threat in threats:
        ways = defaultdict(list)
        for each in (each for each in ranked if kind_of(each.manifest.budgets[0]) == threat):
            ways[_images(each), *each.manifest.budgets, each.manifest.queries].append(each)
        # A longer search on some rows lowers them, and does not change the board's effort.
        weights = {way: (len(set(map(_classifier, runs))), -runs[0].manifest.queries) for way, runs in ways.items()}
        best = [runs[0] for way, runs in ways.items() if weights[way] == max(weights.values())]
        if len(set(map(_images, best))) > 1:
            raise CloBenchError(
                f"{place} holds boards on different images or regions. Name one evaluation of the board to join, as "
                f"in --board {best[0].store.manifest_path(best[0].manifest.key)}"
            )
        chosen += best
    if not chosen:
        against = f" against {' or '.join(threats)}" if threats else ""
        raise CloBenchError(f"{place} has no finished, untargeted run of {STANDARD}{against}, so it has no such board.")
    return chosen


def _is_ranked(evaluation: StoredEvaluation) -> bool:
    manifest = evaluation.manifest
    is_plain = manifest.searches and manifest.target is None and not manifest.trained_on
    return manifest.identity.attack.name == STANDARD and is_plain and evaluation.store.is_finished(manifest)


def _version(evaluation: StoredEvaluation) -> str:
    return evaluation.manifest.identity.attack.version


def _images(evaluation: StoredEvaluation) -> object:
    manifest = evaluation.manifest
    keys = frozenset(manifest.image_keys)
    return keys, manifest.framing.size, manifest.identity.region, manifest.setup.restrict_classes


def _classifier(evaluation: StoredEvaluation) -> object:
    return evaluation.manifest.weights_digest, evaluation.manifest.defense


@contextmanager
def _opened(options: ReportOptions, pattern: StoredEvaluation, images: ImageSet) -> Iterator[Job]:
    """Open the run, and refuse it if its row could not stand on the board."""
    manifest = pattern.manifest
    framing, dataset = manifest.framing, manifest.setup.dataset if options.dataset is None else options.dataset
    if options.save_examples is not None:
        refuse_inside(Path(options.save_examples), dataset, "--save-examples")
    is_resized = (framing.crop or framing.crop_others) and not options.test_size
    settings = replace(
        options,
        dataset=images,
        limit=len(images.chosen),
        size=options.size or (framing.size[0] if is_resized else None),
        attack=options.attack or STANDARD,
        budget=options.budget or manifest.budgets,
        queries=options.queries or (None if options.attack else manifest.queries),
        region=manifest.region and manifest.region.mask,
        restrict_classes=manifest.setup.restrict_classes,
    )
    with open_job(settings) as job:
        task = job.task
        if list(task.labels) != list(images.chosen) or task.image_set.name != images.name:
            raise CloBenchError(f"{task.model_name} was trained on some of the board's images, so it cannot join.")
        if task.framing.size != framing.size:
            raise CloBenchError(
                "The board's images are attacked at {}×{}, and this model's at {}×{}. ".format(
                    *framing.size, *task.framing.size
                )
                + "Leave out --size and --test-size."
            )
        pairs = np.unique([list(task.labels.values()), pattern.store.first_budget(manifest, "label")], axis=1)
        if any(len(set(labels)) < len(labels) for labels in pairs):
            raise CloBenchError(
                "The images fall into other classes than on the board. Check --dataset and --label-map."
            )
        stored = {"dataset": locate_dataset(dataset), "split": options.split or manifest.setup.split}
        yield replace(job, setup=job.setup.model_copy(update=stored | {"by_content": True}))
