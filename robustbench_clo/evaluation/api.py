"""Evaluates one model: checks the options, runs each attack, and turns the records into a report."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.threats import DEFAULT_BUDGETS, Kind, Threat, kind_of, parse_budgets, threats_of
from robustbench_clo.core.types import Budgets, PathLike, Progress
from robustbench_clo.data import selection
from robustbench_clo.data.catalog import SAMPLE, locate_dataset, refuse_inside
from robustbench_clo.data.labels import read_label_map
from robustbench_clo.evaluation.choosing import with_chosen_volumizer
from robustbench_clo.evaluation.masks import read_region
from robustbench_clo.evaluation.notes import notes_on
from robustbench_clo.evaluation.opening import open_task
from robustbench_clo.evaluation.options import MAX_QUERIES, EvaluateOptions
from robustbench_clo.evaluation.patch_store import PatchStore
from robustbench_clo.evaluation.planning import Planner
from robustbench_clo.evaluation.report import ModelReport, rows_of
from robustbench_clo.evaluation.runner import Runner
from robustbench_clo.evaluation.sweep import Sweep
from robustbench_clo.evaluation.targets import RULES, target_named
from robustbench_clo.evaluation.task import Task
from robustbench_clo.evaluation.transfer import with_source
from robustbench_clo.models.folder import is_model_folder
from robustbench_clo.models.normalisation import parse_normalisation
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.plotting.examples import ExampleWriter
from robustbench_clo.plugins.chains import locate_defenses
from robustbench_clo.plugins.registry import Plugin
from robustbench_clo.records.setup import Setup
from robustbench_clo.records.store import Store
from robustbench_clo.runtime.devices import choose_device
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.search.protocols import Attack, Trainable, Traits, load_attack

DEFAULT_ATTACKS: dict[Kind, str] = {"pixels": "npixel", "patch": "patch"}
SAMPLE_QUERIES = 40
"""The cap on an attack's default passes on the 20 sample photos, so that a first run takes only minutes."""


@dataclass(frozen=True)
class Job:
    """One model's evaluation, loaded and checked, before any attack."""

    task: Task
    setup: Setup
    store: Store
    patch_store: PatchStore | None
    attacks: list[tuple[Plugin[Attack], Sweep]]
    writers: list[ExampleWriter | None]
    tuned: bool
    progress: Progress

    def run(self) -> ModelReport:
        planner = Planner(self.task, self.setup, self.store, self.tuned, self.progress)
        planner.avoid_stale_records(self.attacks, self.patch_store)
        runner, manifests = Runner(self.task, planner, self.store, self.patch_store, self.progress), []
        for (plugin, sweep), writer in zip(self.attacks, self.writers, strict=True):
            manifests.append(runner.run(plugin, sweep))
            if writer:
                runner.save_examples(manifests[-1], writer)
        rows = rows_of(manifests, self.store)
        return ModelReport(rows, notes_on(self.task, rows), self.store, manifests)


@contextmanager
def open_job(options: EvaluateOptions) -> Iterator[Job]:
    """Load the model and the data, and refuse whatever cannot be used."""
    attacks, budgets = attacks_and_budgets(options.attack, options.budget)
    trains = any(isinstance(plugin.instance, Trainable) for plugin in attacks)
    if options.train_data is not None and not trains:
        raise CloBenchError("--train-data is for attacks that train a universal patch, such as patch-universal.")
    model = ModelSpec.parse(options.model).absolute()
    (setup, dataset), progress = _setup_of(options, model), options.progress
    if options.save_examples is not None:
        refuse_inside(Path(options.save_examples), dataset, "--save-examples")
    store, workers = Store(options.out), current_workers()
    if options.out is None and workers.size > 1:
        raise CloBenchError("Several workers need one folder for their records. Give `out`.")
    workers.require_shared(store.root)
    progress("Loading", 0)
    device = choose_device(options.device)
    setup, defense = with_chosen_volumizer(setup, device, model, dataset, options.defense, budgets, progress)
    with (
        open_task(setup, device, model, dataset, defense) as own,
        with_source(own, setup, options.source) as task,
    ):
        region = None if options.region is None else read_region(options.region, task)
        threats = threats_of(budgets, task.framing.size, region)
        sweeps, patch_store = [(plugin, _sweep(plugin, threats, options, task)) for plugin in attacks], None
        if trains:
            progress("Reading training images", 0)
            train_data = dataset if options.train_data is None else options.train_data
            patch_store = PatchStore(task, train_data, setup.seed, store)
        folders = example_folders(options.save_examples if workers.leads else None, [each.name for each in attacks])
        name_of = task.vocabulary.name_of
        writers = [ExampleWriter(each, task.labels, budgets, name_of) if each else None for each in folders]
        yield Job(task, setup, store, patch_store, sweeps, writers, bool(options.tuned), progress)


def _setup_of(options: EvaluateOptions, model: ModelSpec) -> tuple[Setup, Any]:
    """Return the setup and the data set. A trained model defaults to its own data set, held-out split and label map."""
    checkpoint, dataset, split, label_map = options.checkpoint, options.dataset, options.split, options.label_map
    trained = ModelSpec.parse(checkpoint) if is_model_folder(checkpoint) else model
    if checkpoint and (model.format == "folder" or trained.format == "object"):
        raise CloBenchError("A checkpoint needs the name of a timm or torchvision architecture as the model.")
    if options.test_size and options.size:
        raise CloBenchError("Give --size or --test-size, not both.")
    if config := trained.config:
        if dataset is None and (dataset := config.dataset) is None:
            raise CloBenchError(f"{trained.name} was trained on a Python object. Name the test images with --dataset.")
        split = split or (config.split if config.dataset and locate_dataset(dataset) == config.dataset else None)
        label_map = config.label_map if label_map is None else label_map
    dataset = SAMPLE if dataset is None else dataset
    mean, std = parse_normalisation(options.mean, options.std) or (None, None)
    return Setup(
        model=model.location,
        checkpoint=str(Path(checkpoint).expanduser().resolve()) if checkpoint else None,
        defense=locate_defenses(options.defense),
        dataset=locate_dataset(dataset),
        split=split,
        mean=mean,
        std=std,
        label_map=None if label_map is None else read_label_map(label_map),
        seed=options.seed or 0,
        keep_trained_on=(options.split or "").casefold() == "train",
        selection=selection.VERSION,
        **{name: getattr(options, name) for name in ("size", "test_size", "crop", "restrict_classes", "limit")},
    ), dataset


def _sweep(plugin: Plugin[Attack], threats: Sequence[Threat], options: EvaluateOptions, task: Task) -> Sweep:
    queries = options.queries or _default_queries(plugin.instance, task)
    target = _target_of(plugin, options.target, task)
    return Sweep(plugin.instance, threats, queries, options.seed or 0, target, skip_certified=options.skip_certified)


def attacks_and_budgets(attack: Any, budget: Budgets | None) -> tuple[list[Plugin[Attack]], list[str]]:
    """Load the attacks and parse the budgets. If only one of them is given, the other defaults to the same threat."""
    budgets = None if budget is None else parse_budgets(budget)
    if attack is None:
        attack = DEFAULT_ATTACKS[kind_of(budgets[0]) if budgets else "pixels"]
    specs = attack if isinstance(attack, Sequence) and not isinstance(attack, str) else [attack]
    attacks = [load_attack(spec) for spec in specs]
    if not attacks:
        raise CloBenchError("Give at least one attack.")
    if budgets is None:
        on_pixels = all("pixels" in Traits.of(plugin.instance).threats for plugin in attacks)
        budgets = parse_budgets(DEFAULT_BUDGETS["pixels" if on_pixels else "patch"])
    kind = kind_of(budgets[0])
    for plugin in attacks:
        if kind not in Traits.of(plugin.instance).threats:
            other: Kind = "pixels" if kind == "patch" else "patch"
            raise CloBenchError(
                f"{plugin.name} takes no {kind.removesuffix('s')} budget, and a run has one threat. "
                f"Give it --budget {DEFAULT_BUDGETS[other]}, or choose an attack such as {DEFAULT_ATTACKS[kind]}."
            )
    return attacks, budgets


def _target_of(plugin: Plugin[Attack], target: int | str | None, task: Task) -> int | str | None:
    """Return the target class or the rule for choosing it, which --target or the attack's own options may name."""
    preset = Traits.of(plugin.instance).target
    targets = {target_named(wanted, task.vocabulary) for wanted in (target, preset) if wanted is not None}
    if len(targets) > 1:
        raise CloBenchError(f"{plugin.name} aims at {preset} and --target at {target}. Give one of them.")
    if isinstance(plugin.instance, Trainable) and targets.intersection(RULES):
        raise CloBenchError(f"{plugin.name} makes one patch for all images, so --target must name one class.")
    if not targets <= {*task.classes, *RULES}:
        named = preset if target is None else target
        raise CloBenchError(f"Target {named!r} is none of the classes that --restrict-classes leaves.")
    return targets.pop() if targets else None


def _default_queries(attack: Attack, task: Task) -> int:
    queries = attack.default_queries(task.framing.pixels)
    if not 1 <= queries <= MAX_QUERIES:
        raise CloBenchError(f"The attack's default is {queries} passes. Give --queries from 1 to {MAX_QUERIES:,}.")
    return min(queries, SAMPLE_QUERIES) if task.image_set.is_demo and not Traits.of(attack).effort else queries


def example_folders(folder: PathLike | None, titles: Sequence[str]) -> Sequence[Path | None]:
    """Return a folder for the examples of each attack, or of each model. Several get a subfolder each."""
    if folder is None or len(titles) == 1:
        return [None if folder is None else Path(folder)] * len(titles)
    names: list[str] = []
    for number, title in enumerate(titles, 1):
        name = re.sub(r"[^\w=-]+", "_", title)
        while name in names:  # two instances of one class have one name, and would replace each other's examples
            name += f"_{number}"
        names.append(name)
    return [Path(folder) / name for name in names]
