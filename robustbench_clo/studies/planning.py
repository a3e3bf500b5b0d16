"""A study's runs: where each is kept, whether its options are sound, and how much work they are."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustbench_clo.chains import Chain, listed
from robustbench_clo.curricula.specs import Ordering, Spec
from robustbench_clo.data.catalog import catalog_name, open_source
from robustbench_clo.errors import CloBenchError
from robustbench_clo.evaluation import attacks_and_budgets
from robustbench_clo.files import key_of
from robustbench_clo.models import require_model
from robustbench_clo.models.architectures import require_trainable
from robustbench_clo.models.folder import is_model_folder
from robustbench_clo.recipe import locate, locate_dataset
from robustbench_clo.reports.tables import Cell, Table, number
from robustbench_clo.studies.definition import Arm, Evaluation, Study
from robustbench_clo.training.given import is_trained
from robustbench_clo.training.settings import Settings, check_choices

SOME_PIXELS = 224 * 224
"""For an attack's default effort, before the images' size is known."""


@dataclass(frozen=True)
class Run:
    arm: Arm
    seed: int
    root: Path

    @property
    def defenses(self) -> list[str]:
        return [each for each in listed(self.arm.defense) if each != "none"]

    @property
    def training(self) -> dict[str, Any]:
        """The options of `train`. A curriculum keeps its order throughout, unless it asks for `checks`."""
        arm = self.arm
        assert arm.train
        options = arm.train.given() | arm.model_dump(
            include={"model", "dataset", "size", "label_map"}, exclude_none=True
        )
        curriculum = options.pop("curriculum", "none")
        if isinstance(Spec.parse(curriculum).options, Ordering) and not re.search(r"checks\s*=", curriculum):
            curriculum += ",checks=0"
        return options | {"defense": self.defenses, "curriculum": curriculum, "seed": self.seed}

    @property
    def folder(self) -> Path:
        """It follows from the options alone, so that arms and studies that agree share it."""
        options, curriculum = self.training, Spec.parse(self.training["curriculum"])
        places = {"model": locate(self.arm.model), "dataset": locate_dataset(self.arm.dataset)}
        spelt_out = {"defense": Chain.load_installed(self.defenses).spelt_out, "curriculum": curriculum.stored()}
        words = [re.split(r"[:,]", each)[0] for each in (Path(self.arm.model).name, *self.defenses, curriculum.name)]
        name = re.sub(r"[^\w.-]+", "_", "-".join(word for word in words if word != "none"))[:80]
        return self.root / "trained" / f"{name}-seed{self.seed}-{key_of(options | places | spelt_out)[:8]}"


def runs_of(study: Study, root: Path) -> list[Run]:
    """Seed after seed, so that an interrupted study has whole replications."""
    return [Run(arm, seed, root) for seed in range(study.seeds) for arm in study.arm if seed in study.seeds_of(arm)]


def check(study: Study, root: Path) -> None:
    """Refuse a misspelt name in the last arm before the first is trained."""
    for dataset in {arm.dataset for arm in study.arm}:
        if not catalog_name(dataset) and not Path(dataset).expanduser().exists():
            open_source(dataset)
    wrapped = {arm.name for arm in study.arm if not arm.train and Run(arm, 0, root).defenses}
    for arm in study.arm:
        try:
            _check_arm(Run(arm, 0, root))
            measured: Counter[str] = Counter()
            for evaluation in (each for each in study.evaluate if each.applies_to(arm)):
                budgets = attacks_and_budgets(evaluation.attack, evaluation.budget)[1]
                measured.update(f"{evaluation.title} at {budget}" for budget in budgets)
                if evaluation.source_arm in wrapped:
                    raise CloBenchError(f"The source {evaluation.source_arm!r} has a defense that is not trained in.")
            for title in (title for title, count in measured.items() if count > 1):
                raise CloBenchError(f"Two evaluations are both {title}. Give each a `name`.")
        except CloBenchError as error:
            raise CloBenchError(f"Arm {arm.name!r}: {error}") from error


def _check_arm(run: Run) -> None:
    arm = run.arm
    if not arm.train:
        require_model(arm.model)
        for link in Chain.load(run.defenses).needs_training:
            raise CloBenchError(f"{link.name} must be trained. Give the arm `train = {{}}`.")
        return
    if arm.checkpoint:
        raise CloBenchError("A checkpoint is for arms that are not trained.")
    (require_model if is_trained(arm.model) else require_trainable)(arm.model)
    Chain.load_installed(run.defenses)
    settings = {name: value for name, value in run.training.items() if name in (*Settings.model_fields, "epochs")}
    check_choices(arm.train.recipe or "default", settings)


def size_of(study: Study, root: Path) -> tuple[Table, str]:
    """Each arm's work, and a sentence on the whole."""
    rows, folders, total, evaluations = [], set[Path](), 0, 0
    for arm in study.arm:
        runs = [Run(arm, seed, root) for seed in study.seeds_of(arm)]
        own, trained = (
            [each for each in study.evaluate if each.applies_to(arm)],
            {run.folder for run in runs if arm.train},
        )
        passes = len(runs) * sum(_passes(evaluation) for evaluation in own)
        folders, total, evaluations = folders | trained, total + passes, evaluations + len(runs) * len(own)
        cells = {
            "arm": arm.name,
            "model": Path(arm.model).name,
            "defense": " + ".join(runs[0].defenses),
            "curriculum": runs[0].training["curriculum"] if arm.train else "",
            "training": _length(arm),
            "trained": f"{sum(map(is_model_folder, trained))} of {len(trained)}" * bool(trained),
        }
        rows.append({name: Cell(text) for name, text in cells.items()} | {"passes at most": number(passes or None)})
    sentence = f"{len(folders):,} models to train, of which {sum(map(is_model_folder, folders)):,} are finished. "
    sentence += f"{evaluations:,} evaluations, with at most {total:,} passes"
    unlimited = any(each.limit is None for each in study.evaluate)
    return Table.of(
        study.title or "The study", rows
    ), sentence + ", counting 10,000 images where there is no limit." * unlimited + "." * (not unlimited)


def _passes(evaluation: Evaluation) -> int:
    [attack], budgets = attacks_and_budgets(evaluation.attack, evaluation.budget)
    return (
        (evaluation.limit or 10_000)
        * len(budgets)
        * (evaluation.queries or attack.instance.default_queries(SOME_PIXELS))
    )


def _length(arm: Arm) -> str:
    if not arm.train:
        return ""
    if arm.train.steps:
        return f"{arm.train.steps:,} steps"
    return f"{arm.train.epochs:g} epochs" if arm.train.epochs else "the default"
