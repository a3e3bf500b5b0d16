"""`train` checks the options, reads the data and hands both to a job."""

import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import key_of
from robustbench_clo.core.options import takes
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.threats import parse_budgets
from robustbench_clo.curricula.specs import CurriculumSpec
from robustbench_clo.data.catalog import locate_dataset, refuse_inside
from robustbench_clo.data.labels import read_label_map
from robustbench_clo.models.architectures import require_trainable
from robustbench_clo.models.folder import WEIGHTS, ModelConfig, read_config
from robustbench_clo.models.spec import ModelSpec, named_format
from robustbench_clo.plugins.chains import Chain, listed
from robustbench_clo.plugins.protocols import Fitted
from robustbench_clo.runtime.devices import choose_device
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.slicing.candidates import AUTOMATIC
from robustbench_clo.training import data, folders
from robustbench_clo.training.for_budget import BudgetChoice, Start, validation_for
from robustbench_clo.training.job import Job
from robustbench_clo.training.options import TrainOptions
from robustbench_clo.training.pretrained_start import start_of
from robustbench_clo.training.settings import check_choices


@takes(TrainOptions)
def train(options: TrainOptions) -> ModelConfig:
    """Train a network, with or without defenses and a curriculum, and save it as a model folder.

    With a `budget`, the defense is the one that certifies the most against it after a short pilot run.

    Returns:
        The folder's config, which holds the settings, the `history` and the `test_accuracy`. To score the model,
        give the folder to `evaluate`.

    Raises:
        CloBenchError: An option, the model or the data cannot be used. The message says what to change.

    Example:
        >>> config = train("small-cnn", "shapes", "runs/shapes", curriculum="mi", epochs=2)
        >>> print(config.test_accuracy)
    """
    chosen, curriculum = check_choices(options), CurriculumSpec.parse(options.curriculum)
    device, folder = choose_device(options.device), Path(options.out).expanduser()
    # With `--model mlp --out mlp`, the run's own folder must not hide the architecture when the command is repeated.
    is_own_name = isinstance(options.model, str) and Path(options.model) == folder == Path(folder.name)
    model = ModelSpec(named_format(folder.name), folder.name) if is_own_name else ModelSpec.parse(options.model)
    if model.is_architecture:
        require_trainable(model.name)
    defenses = Chain.load_installed(options.defense)
    label_map = None if options.label_map is None else read_label_map(options.label_map)
    if len({type(link.instance) for link in defenses.of(Fitted)}) < len(defenses.of(Fitted)):
        raise CloBenchError("A fitted defense can be named only once in a run.")
    budgets = None if options.budget is None else parse_budgets(options.budget)
    if budgets and listed(options.defense) not in ([], [AUTOMATIC]):
        raise CloBenchError("--budget chooses the defense. Leave out --defense, or --budget to train the one you name.")
    refuse_inside(folder, options.dataset)
    image_set, split, test_set = data.open_splits(options.dataset, options.limit)
    limit, validation = options.limit, options.validation
    if budgets and validation is None and test_set:
        validation = validation_for(options, image_set.size)

    def start_with(defenses: Chain, size: int | None) -> Start:
        with seeded(0, device), torch.inference_mode(False):
            return start_of(model, bool(options.pretrained), size, image_set, defenses, label_map)

    def splits_for(start: Start) -> data.Splits:
        place, framing = locate_dataset(options.dataset), start.framing
        key = key_of(place, limit, validation, framing.size, framing.crop, label_map, start.digests)
        for_model, report = (
            (start.classes, start.trained_on, start.channels_last),
            partial(options.progress, "Reading images"),
        )
        return data.remembered(
            key, partial(data.read_splits, image_set, test_set, limit, validation, framing, *for_model, report)
        )

    with data.remembering() if budgets else nullcontext():
        size = options.size
        if budgets:
            with folders.claimed(folder, options.progress):
                spec, size = BudgetChoice(
                    options, budgets, start_with, lambda start: splits_for(start).training, device
                ).best()
            defenses = Chain.load(spec)
        start = start_with(defenses, size)
        job = Job(options, start, defenses, curriculum, chosen, device)
        if job.fits_only and (chosen or options.curriculum not in (None, "none") or job.recipe != "default"):
            raise CloBenchError(
                "Only the defense would be fitted, and the training options ignored. Add --steps or --epochs."
            )
        adversaries = job.adversaries()
        with folders.claimed(folder, options.progress):
            job.run(splits_for(start), adversaries, folder, split)
            config = read_config(folder)
    if config.stored_images and current_workers().leads:
        warnings.warn(
            f"{folder / WEIGHTS} holds copies of {config.stored_images:,} training images, which the model needs. "
            "Share it only with those who may see them.",
            stacklevel=3,
        )
    return config
