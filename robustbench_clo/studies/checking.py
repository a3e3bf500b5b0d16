"""Refuses a mistake in a study's last arm before the first is trained."""

from collections import Counter
from pathlib import Path

from robustbench_clo.chains import Chain
from robustbench_clo.data.catalog import catalog_name, open_source, refuse_inside
from robustbench_clo.data.labels import Vocabulary, read_label_map
from robustbench_clo.errors import CloBenchError, blamed
from robustbench_clo.evaluation import attacks_and_budgets
from robustbench_clo.models import require_model
from robustbench_clo.models.architectures import require_trainable
from robustbench_clo.protocols import Trainable
from robustbench_clo.studies.definition import Arm, Evaluation, Study
from robustbench_clo.studies.planning import Run
from robustbench_clo.threats import threats_of
from robustbench_clo.training.data import open_splits
from robustbench_clo.training.given import design_of, is_trained
from robustbench_clo.training.settings import Settings, check_choices
from robustbench_clo.transfer import UNDEFENDED


def check_names(study: Study, root: Path) -> None:
    """Nothing is loaded or fetched."""
    wrapped = {arm.name for arm in study.arm if not arm.train and Run(arm, 0, root).defenses}
    for evaluation in study.evaluate:
        with blamed(f"Evaluation {evaluation.title!r}"):
            _check_evaluation(evaluation, wrapped)
    for arm in study.arm:
        with blamed(f"Arm {arm.name!r}"):
            _check_arm(Run(arm, 0, root))
            own = [(each, attacks_and_budgets(each.attack, each.budget)[1]) for each in study.evaluations_of(arm)]
            measured = Counter(f"{each.title} at {budget}" for each, budgets in own for budget in budgets)
            for title in (title for title, count in measured.items() if count > 1):
                raise CloBenchError(f"Two evaluations are both {title}. Give each a `name`.")
            if arm.name not in wrapped and any(each.source == UNDEFENDED for each, _ in own):
                raise CloBenchError('It has no undefended form. Name another source, such as "arm:NAME".')


def check_against_data(study: Study, root: Path) -> None:
    """Whether each network that is to be trained takes its defenses and images, and can be evaluated as asked."""
    tried = set()
    for arm in (arm for arm in study.arm if arm.train):
        run, evaluations = Run(arm, 0, root), study.evaluations_of(arm)
        pretrained = run.training.get("pretrained", False)
        setting = repr((arm.model_dump(exclude={"name", "train"}), pretrained, evaluations))
        if setting in tried:
            continue
        tried.add(setting)
        with blamed(f"Arm {arm.name!r}"):
            label_map, defenses = read_label_map(arm.label_map) if arm.label_map else None, Chain.load(run.defenses)
            design = design_of(
                arm.model,
                pretrained,
                arm.size,
                open_splits(arm.dataset, run.training.get("limit"))[0],
                defenses,
                label_map,
            )
            for evaluation in evaluations:
                threats_of(attacks_and_budgets(evaluation.attack, evaluation.budget)[1], design.framing.size)
                if evaluation.split:
                    open_source(arm.dataset, evaluation.split, evaluation.limit)
                if evaluation.target is not None:
                    Vocabulary(design.classes.names, len(design.classes.names)).index_of(evaluation.target)


def _check_evaluation(evaluation: Evaluation, wrapped: set[str]) -> None:
    [attack], _ = attacks_and_budgets(evaluation.attack, evaluation.budget)
    if evaluation.source_arm in wrapped:
        raise CloBenchError(f"The source {evaluation.source_arm!r} has a defense that is not trained in.")
    if evaluation.source and evaluation.source != UNDEFENDED and not evaluation.source_arm:
        require_model(evaluation.source)
    if evaluation.train_data and not isinstance(attack.instance, Trainable):
        raise CloBenchError("train_data is for attacks that train a universal patch.")


def _check_arm(run: Run) -> None:
    arm = run.arm
    _check_files(arm, run.root)
    if not arm.train:
        require_model(arm.model)
        for link in Chain.load(run.defenses).needs_training:
            raise CloBenchError(f"{link.name} must be trained. Give the arm `train = {{}}`.")
        return
    if arm.checkpoint or arm.test_size or arm.crop:
        raise CloBenchError("A checkpoint, test_size or crop is for arms that are not trained.")
    (require_model if is_trained(arm.model) else require_trainable)(arm.model)
    Chain.load_installed(run.defenses)
    settings = {name: value for name, value in run.training.items() if name in (*Settings.model_fields, "epochs")}
    check_choices(arm.train.recipe or "default", settings)


def _check_files(arm: Arm, root: Path) -> None:
    if not catalog_name(arm.dataset) and not Path(arm.dataset).expanduser().exists():
        open_source(arm.dataset)  # for its message
    refuse_inside(root, arm.dataset)
    if arm.label_map:
        read_label_map(arm.label_map)
    if arm.checkpoint and not Path(arm.checkpoint).expanduser().exists():
        raise CloBenchError(f"There is no checkpoint {arm.checkpoint}.")
