"""A study's runs: where each is kept, and how much work they are."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robustbench_clo.core.files import key_of
from robustbench_clo.curricula.specs import CurriculumSpec, Ordering
from robustbench_clo.data.catalog import locate_dataset
from robustbench_clo.evaluation.api import attacks_and_budgets
from robustbench_clo.models.folder import is_model_folder
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.plugins.chains import Chain, joined, listed
from robustbench_clo.reports.tables import Cell, Table, number
from robustbench_clo.studies.definition import Arm, EvaluationEntry, Study
from robustbench_clo.training.options import TrainingOptions

ASSUMED_PIXELS = 224 * 224
"""A dry run reads no images, so it asks for an attack's default passes at this size."""


@dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    arm: Arm
    seed: int
    root: Path

    @property
    def defenses(self) -> list[str]:
        return [each for each in listed(self.arm.defense) if each != "none"]

    @property
    def training(self) -> dict[str, Any]:
        """The options for `train`. A curriculum gets `checks=0` by default, so it cannot fall back to shuffling."""
        arm = self.arm
        assert arm.train
        options = arm.train.given(TrainingOptions) | {
            name: value for name in ("model", "dataset", "size", "label_map") if (value := getattr(arm, name))
        }
        curriculum = options.pop("curriculum", "none")
        if isinstance(CurriculumSpec.parse(curriculum).options, Ordering) and not re.search(r"checks\s*=", curriculum):
            curriculum += ",checks=0"
        return options | {"defense": self.defenses, "curriculum": curriculum, "seed": self.seed}

    @property
    def folder(self) -> Path:
        """The trained model's folder. It depends on the options alone, so arms and studies that agree share it."""
        options, curriculum = self.training, CurriculumSpec.parse(self.training["curriculum"])
        locations = {"model": ModelSpec.parse(self.arm.model).location, "dataset": locate_dataset(self.arm.dataset)}
        spelt_out = {"defense": Chain.load_installed(self.defenses).spelt_out, "curriculum": curriculum.stored()}
        words = [re.split(r"[:,]", each)[0] for each in (Path(self.arm.model).name, *self.defenses, curriculum.name)]
        name = re.sub(r"[^\w.-]+", "_", "-".join(word for word in words if word != "none"))[:80]
        return self.root / "trained" / f"{name}-seed{self.seed}-{key_of(options | locations | spelt_out)[:8]}"

    def halved(self, steps: int) -> Run:
        """This run of `steps` steps with half as many. It shares its folder with an arm that asks for that length."""
        train = self.arm.train
        assert train
        half = replace(train, epochs=train.epochs / 2) if train.epochs else replace(train, steps=steps // 2)
        return replace(self, arm=replace(self.arm, name=f"{self.arm.name} at half its length", train=half))


def runs_of(study: Study, root: Path) -> list[Run]:
    """All runs, ordered by seed, so that an interrupted study has complete replicates."""
    return [Run(arm, seed, root) for seed in range(study.seeds) for arm in study.arm if seed in study.seeds_of(arm)]


def size_of(study: Study, root: Path) -> tuple[Table, str]:
    """For a dry run: a table of each arm's work, and a sentence with the totals."""
    rows, folders, total, evaluations = [], set[Path](), 0, 0
    for arm in study.arm:
        runs = [Run(arm, seed, root) for seed in study.seeds_of(arm)]
        own, trained = study.evaluations_of(arm), {run.folder for run in runs if arm.train}
        passes = len(runs) * sum(_passes(evaluation) for evaluation in own)
        folders, total, evaluations = folders | trained, total + passes, evaluations + len(runs) * len(own)
        cells = {
            "arm": arm.name,
            "model": Path(arm.model).name,
            "defense": joined(runs[0].defenses) or "",
            "curriculum": runs[0].training["curriculum"] if arm.train else "",
            "training": _length(arm),
            "trained": f"{sum(map(is_model_folder, trained))} of {len(trained)}" * bool(trained),
        }
        rows.append({name: Cell(text) for name, text in cells.items()} | {"passes at most": number(passes or None)})
    sentence = f"{len(folders):,} models to train, of which {sum(map(is_model_folder, folders)):,} are finished. "
    sentence += f"{evaluations:,} evaluations, with at most {total:,} passes"
    sentence += ", counting 10,000 images where there is no limit" * any(not each.limit for each in study.evaluate)
    if halves := sum(map(study.needs_plateau, study.arm)):
        sentence += f". Up to {halves:,} more runs, of half the length, test convergence"
    return Table.of(study.title or "The study", rows), f"{sentence}."


def _passes(evaluation: EvaluationEntry) -> int:
    [attack], budgets = attacks_and_budgets(evaluation.attack, evaluation.budget)
    queries = evaluation.queries or attack.instance.default_queries(ASSUMED_PIXELS)
    return (evaluation.limit or 10_000) * len(budgets) * queries


def _length(arm: Arm) -> str:
    if not arm.train:
        return ""
    if arm.train.steps:
        return f"{arm.train.steps:,} steps"
    return f"{arm.train.epochs:g} epochs" if arm.train.epochs else "the default"
