"""Checks a whole study before any work, so that a mistake in its last arm does not show only after hours."""

from collections import Counter
from pathlib import Path

from robustbench_clo.core.errors import CloBenchError, errors_in
from robustbench_clo.core.threats import threats_of
from robustbench_clo.data.catalog import catalog_name, open_image_set, refuse_inside
from robustbench_clo.data.labels import Vocabulary, read_label_map
from robustbench_clo.evaluation.api import attacks_and_budgets
from robustbench_clo.evaluation.masks import picture_of_region
from robustbench_clo.evaluation.options import ModelOptions
from robustbench_clo.evaluation.targets import target_named
from robustbench_clo.evaluation.transfer import UNDEFENDED
from robustbench_clo.models.architectures import require_trainable
from robustbench_clo.models.loading import require_model
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.search.protocols import Trainable
from robustbench_clo.studies.definition import Arm, EvaluationEntry, Study
from robustbench_clo.studies.planning import Run
from robustbench_clo.training.data import open_splits
from robustbench_clo.training.pretrained_start import start_of
from robustbench_clo.training.settings import check_choices


def check_names(study: Study, root: Path) -> None:
    """Check the models, plugins, files and options that the study names, without loading or downloading weights."""
    defended_untrained = {arm.name for arm in study.arm if not arm.train and Run(arm, 0, root).defenses}
    for evaluation in study.evaluate:
        with errors_in(f"Evaluation {evaluation.title!r}"):
            _check_evaluation(evaluation, defended_untrained)
    for arm in study.arm:
        with errors_in(f"Arm {arm.name!r}"):
            _check_arm(Run(arm, 0, root))
            own = [(each, attacks_and_budgets(each.attack, each.budget)[1]) for each in study.evaluations_of(arm)]
            measured = Counter(f"{each.title} at {budget}" for each, budgets in own for budget in budgets)
            for title in (title for title, count in measured.items() if count > 1):
                raise CloBenchError(f"Two evaluations are both {title}. Give each a `name`.")
            if arm.name not in defended_untrained and any(each.source == UNDEFENDED for each, _ in own):
                raise CloBenchError('It has no undefended form. Name another source, such as "arm:NAME".')


def check_against_data(study: Study, root: Path) -> None:
    """Check that each network to be trained takes its defenses and images, and can be evaluated as asked."""
    tried = set()
    for arm in (arm for arm in study.arm if arm.train):
        run, evaluations = Run(arm, 0, root), study.evaluations_of(arm)
        pretrained = run.training.get("pretrained", False)
        setting = repr((arm.given(ModelOptions), pretrained, evaluations))
        if setting in tried:
            continue
        tried.add(setting)
        with errors_in(f"Arm {arm.name!r}"):
            label_map, defenses = read_label_map(arm.label_map) if arm.label_map else None, Chain.load(run.defenses)
            image_set = open_splits(arm.dataset, run.training.get("limit"))[0]
            start = start_of(ModelSpec.parse(arm.model), pretrained, arm.size, image_set, defenses, label_map)
            for evaluation in evaluations:
                threats_of(attacks_and_budgets(evaluation.attack, evaluation.budget)[1], start.framing.size)
                if evaluation.split:
                    open_image_set(arm.dataset, evaluation.split, evaluation.limit)
                if evaluation.target is not None:
                    target_named(evaluation.target, Vocabulary(start.classes.names, len(start.classes.names)))


def _check_evaluation(evaluation: EvaluationEntry, defended_untrained: set[str]) -> None:
    [attack], _ = attacks_and_budgets(evaluation.attack, evaluation.budget)
    if evaluation.source_arm in defended_untrained:
        raise CloBenchError(f"The source {evaluation.source_arm!r} has a defense that is not trained in.")
    if evaluation.source and evaluation.source != UNDEFENDED and not evaluation.source_arm:
        require_model(ModelSpec.parse(evaluation.source))
    if evaluation.region is not None:
        picture_of_region(evaluation.region)
    if evaluation.train_data and not isinstance(attack.instance, Trainable):
        raise CloBenchError("train_data is for attacks that train a universal patch.")


def _check_arm(run: Run) -> None:
    arm, model = run.arm, ModelSpec.parse(run.arm.model)
    _check_files(arm, run.root)
    if not arm.train:
        require_model(model)
        for link in Chain.load(run.defenses).needs_training:
            raise CloBenchError(f"{link.name} must be trained. Give the arm `train = {{}}`.")
        return
    if arm.checkpoint or arm.test_size or arm.crop or arm.mean or arm.std:
        raise CloBenchError("A checkpoint, test_size, crop, mean or std is for arms that are not trained.")
    if model.is_architecture:
        require_trainable(model.name)
    else:
        require_model(model)
    Chain.load_installed(run.defenses)
    check_choices(arm.train)


def _check_files(arm: Arm, root: Path) -> None:
    if not catalog_name(arm.dataset) and not Path(arm.dataset).expanduser().exists():
        open_image_set(arm.dataset)  # raises the usual error for an unknown data set
    refuse_inside(root, arm.dataset)
    if arm.label_map:
        read_label_map(arm.label_map)
    if arm.checkpoint and not Path(arm.checkpoint).expanduser().exists():
        raise CloBenchError(f"There is no checkpoint {arm.checkpoint}.")
