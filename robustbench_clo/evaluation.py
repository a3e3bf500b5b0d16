"""`evaluate`: checks the options, has each attack run, and turns the records into a report."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from robustbench_clo.chains import Defenses
from robustbench_clo.comparison import WORST_CASE, flag_beaten_gradients, worst_case, worst_records
from robustbench_clo.data import selection
from robustbench_clo.data.catalog import SAMPLE, refuse_inside
from robustbench_clo.data.labels import LabelMap, read_label_map
from robustbench_clo.engine import choose_device
from robustbench_clo.errors import CloBenchError, whole_number
from robustbench_clo.examples import ExampleWriter
from robustbench_clo.files import PathLike
from robustbench_clo.models.folder import is_model_folder, read_config
from robustbench_clo.notes import notes_on
from robustbench_clo.patch_training import Workshop
from robustbench_clo.planning import Planner
from robustbench_clo.protocols import Attack, Progress, Trainable, Traits
from robustbench_clo.recipe import Recipe, locate, locate_dataset, locate_defenses
from robustbench_clo.records import Manifest, Record
from robustbench_clo.registry import Plugin, load_attack
from robustbench_clo.runner import Runner
from robustbench_clo.scores import Row, summarise
from robustbench_clo.store import Store
from robustbench_clo.sweep import Sweep
from robustbench_clo.task import Task, open_task
from robustbench_clo.team import current_team
from robustbench_clo.threats import DEFAULT_BUDGETS, Budgets, Kind, kind_of, parse_budgets, threats_of
from robustbench_clo.transfer import with_source

DEFAULT_ATTACKS: dict[Kind, str] = {"pixels": "npixel", "patch": "patch"}
MAX_QUERIES = 10_000_000
SAMPLE_QUERIES = 40
"""On the 20-photo sample, so that a first run takes minutes."""


@dataclass(frozen=True)
class Report:
    rows: list[Row]
    notes: list[str]
    """What a reader must know beside the numbers."""
    _store: Store = field(repr=False)
    manifests: list[Manifest] = field(repr=False)

    def records(self, attack: str | None = None) -> Iterator[Record]:
        """Stream the records of the first attack, or of the one named as in its rows."""
        for manifest in self.manifests:
            if attack in (None, manifest.attack):
                return self._store.records(manifest)
        if attack == WORST_CASE:
            return worst_records(self.manifests, [self._store.records(manifest) for manifest in self.manifests])
        raise CloBenchError(f"This report has no attack {attack!r}.")


def evaluate(
    model: Any,
    dataset: Any = None,
    attack: str | Attack | Sequence[str | Attack] | None = None,
    *,
    budget: Budgets | None = None,
    queries: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    defense: Defenses | None = None,
    target: int | str | None = None,
    source: Any = None,
    train_data: Any = None,
    checkpoint: PathLike | None = None,
    split: str | None = None,
    size: int | None = None,
    test_size: bool = False,
    crop: float | None = None,
    label_map: LabelMap | None = None,
    restrict_classes: bool = False,
    skip_certified: bool = False,
    device: str | None = None,
    tuned: bool = True,
    out: PathLike | None = None,
    save_examples: PathLike | None = None,
    progress: Progress = lambda stage, share: None,
) -> Report:
    """Attack a classifier and score it: one row per attack and budget, and the worst case of several attacks.

    The options are those of `clo-bench evaluate`. `model` and `source` may also be a module from RGB images in [0, 1]
    to logits, or a foolbox or ART model; `dataset` and `train_data` a pair (images, labels) or a Dataset.
    With `out`, a second call resumes or reuses the first.
    """
    attacks, budgets = attacks_and_budgets(attack, budget)
    queries, seed = whole_number("queries", queries, 1, MAX_QUERIES), whole_number("seed", seed, 0) or 0
    trained_into = checkpoint if is_model_folder(checkpoint) else None
    if checkpoint and (is_model_folder(model) or not (trained_into or isinstance(model, str))):
        raise CloBenchError("A checkpoint needs the name of a timm architecture as the model.")
    trains = any(isinstance(plugin.instance, Trainable) for plugin in attacks)
    if train_data is not None and not trains:
        raise CloBenchError("--train-data is for attacks that train a universal patch, such as patch-universal.")
    if crop is not None and not 0.1 <= crop <= 1:
        raise CloBenchError(f"--crop {crop} is out of range: give the share of the side that is kept, from 0.1 to 1.")
    if test_size and size:
        raise CloBenchError("Give --size or --test-size, not both.")
    keep_trained_on = (split or "").casefold() == "train"
    dataset, split, label_map = _data_for(trained_into or model, dataset, split, label_map)
    if save_examples is not None:
        refuse_inside(Path(save_examples), dataset, "--save-examples")
    recipe = Recipe(
        model=locate(model),
        checkpoint=str(Path(checkpoint).expanduser().resolve()) if checkpoint else None,
        defense=locate_defenses(defense),
        dataset=locate_dataset(dataset),
        split=split,
        size=whole_number("size", size, 1),
        test_size=test_size,
        crop=crop,
        label_map=None if label_map is None else read_label_map(label_map),
        restrict_classes=restrict_classes,
        limit=whole_number("limit", limit, 1),
        seed=seed,
        keep_trained_on=keep_trained_on,
        selection=selection.VERSION,
    )
    store, team = Store(out), current_team()
    if out is None and team.size > 1:
        raise CloBenchError("Several workers need one folder for their records. Give `out`.")
    team.require_shared(store.root)
    progress("Loading", 0)
    with (
        open_task(recipe, choose_device(device), model, dataset, defense) as own,
        with_source(own, recipe, source) as task,
    ):
        threats = threats_of(budgets, task.framing.size)
        sweeps = [
            Sweep(
                each.instance,
                threats,
                queries or _default_queries(each.instance, task),
                seed,
                _aim(each, target, task),
                skip_certified=skip_certified,
            )
            for each in attacks
        ]
        workshop = None
        if trains:
            progress("Reading training images", 0)
            workshop = Workshop(task, dataset if train_data is None else train_data, seed, store)
        folders = _example_folders(save_examples if team.leads else None, attacks)
        writers = [ExampleWriter(folder, task, budgets) if folder else None for folder in folders]
        planner = Planner(task, recipe, store, tuned, progress)
        planner.avoid_stale_records(list(zip(attacks, sweeps, strict=True)), workshop)
        runner = Runner(task, planner, store, workshop, progress)
        manifests = []
        for plugin, sweep, writer in zip(attacks, sweeps, writers, strict=True):
            manifests.append(runner.run(plugin, sweep))
            if writer:
                runner.save_examples(manifests[-1], writer)
    rows = rows_of(manifests, store)
    return Report(rows, notes_on(task, rows), store, manifests)


def _data_for(
    model: Any, dataset: Any, split: str | None, label_map: LabelMap | None
) -> tuple[Any, str | None, LabelMap | None]:
    """A trained model defaults to its own data set, held-out split and label map."""
    if not is_model_folder(model):
        return SAMPLE if dataset is None else dataset, split, label_map
    config = read_config(Path(model))
    if dataset is None and config.dataset is None:
        raise CloBenchError(f"{model} was trained on a Python object. Name the images to score with --dataset.")
    dataset = config.dataset if dataset is None else dataset
    own_split = config.split if config.dataset and locate_dataset(dataset) == config.dataset else None
    return dataset, split or own_split, config.label_map if label_map is None else label_map


def attacks_and_budgets(attack: Any, budget: Budgets | None) -> tuple[list[Plugin[Attack]], list[str]]:
    """Either one, where it is not given, follows from the other's threat."""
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


def _aim(plugin: Plugin[Attack], target: int | str | None, task: Task) -> int | None:
    preset = Traits.of(plugin.instance).target
    aims = {task.vocabulary.index_of(wanted) for wanted in (target, preset) if wanted is not None}
    if len(aims) > 1:
        raise CloBenchError(f"{plugin.name} aims at {preset} and --target at {target}. Give one of them.")
    if not aims <= set(task.classes):
        raise CloBenchError(
            f"Target {(preset if target is None else target)!r} is none of the classes that --restrict-classes leaves."
        )
    return aims.pop() if aims else None


def rows_of(manifests: Sequence[Manifest], store: Store) -> list[Row]:
    tables = []
    for manifest in manifests:
        files = {budget: str(store.patch_path(key)) for budget, key in manifest.patches.items()}
        table = summarise(manifest, store.outcomes(manifest))
        tables.append([replace(row, patch_file=files.get(str(row.budget))) for row in table])
    rows = flag_beaten_gradients(manifests, tables)
    if len(manifests) > 1:
        rows += worst_case(manifests, [store.records(manifest) for manifest in manifests], rows)
    return rows


def _default_queries(attack: Attack, task: Task) -> int:
    queries = attack.default_queries(task.framing.pixels)
    if not 1 <= queries <= MAX_QUERIES:
        raise CloBenchError(
            f"An attack's default effort is {queries} passes. Give --queries from 1 to {MAX_QUERIES:,}."
        )
    return min(queries, SAMPLE_QUERIES) if task.source.is_demo and not Traits.of(attack).effort else queries


def _example_folders(folder: PathLike | None, attacks: Sequence[Plugin[Attack]]) -> Sequence[Path | None]:
    if folder is None or len(attacks) == 1:
        return [None if folder is None else Path(folder)] * len(attacks)
    names = [re.sub(r"[^\w=-]+", "_", plugin.name) for plugin in attacks]
    # Two instances of one class have one name, and the second's examples would replace the first's.
    return [Path(folder) / (f"{name}_{at + 1}" if name in names[:at] else name) for at, name in enumerate(names)]
