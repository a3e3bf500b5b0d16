"""`train`: checks the options, reads the data and hands them to a job."""

import os
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from robustbench_clo.chains import Chain
from robustbench_clo.curricula.specs import Spec
from robustbench_clo.data.catalog import refuse_inside
from robustbench_clo.data.labels import LabelMap, read_label_map
from robustbench_clo.engine import choose_device
from robustbench_clo.errors import CloBenchError, whole_number
from robustbench_clo.files import key_of
from robustbench_clo.models.architectures import require_trainable
from robustbench_clo.models.folder import WEIGHTS, Config, read_config
from robustbench_clo.protocols import Fitted, Progress
from robustbench_clo.randomness import seeded
from robustbench_clo.recipe import locate_dataset
from robustbench_clo.team import current_team
from robustbench_clo.training import data, folders
from robustbench_clo.training.given import Given, design_of, is_trained
from robustbench_clo.training.job import Job
from robustbench_clo.training.precision import check_precision
from robustbench_clo.training.settings import check_choices


def train(
    model: Any,
    dataset: Any,
    out: str | os.PathLike[str],
    *,
    defense: str | Sequence[str] | None = None,
    curriculum: str | None = None,
    pretrained: bool = False,
    recipe: str = "default",
    steps: int | None = None,
    epochs: float | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    weight_decay: float | None = None,
    augment: bool | None = None,
    validation: float | None = None,
    precision: str | None = None,
    size: int | None = None,
    limit: int | None = None,
    label_map: LabelMap | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: Progress = lambda stage, share: None,
) -> Config:
    """Train a network into the folder `out`, and return what its config holds. A second call resumes or reuses it.

    The options are those of `clo-bench train`. `model` may also be a module, of which a copy is trained, and `dataset`
    a pair (images, labels) or a Dataset.
    """
    numbers = {"steps": steps, "epochs": epochs, "learning_rate": learning_rate, "batch_size": batch_size}
    chosen = check_choices(
        recipe, {**numbers, "optimizer": optimizer, "weight_decay": weight_decay, "augment": augment}
    )
    spec, where, folder = Spec.parse(curriculum), choose_device(device), Path(out).expanduser()
    seed = whole_number("seed", seed, 0) or 0
    check_precision(precision)
    if validation is not None and not 0 <= validation <= 0.5:
        raise CloBenchError(f"--validation {validation} is out of range: give a share from 0 to 0.5.")
    if not is_trained(model):
        require_trainable(model := str(model))
    defenses, mapping = Chain.load_installed(defense), None if label_map is None else read_label_map(label_map)
    if len({type(link.instance) for link in defenses.of(Fitted)}) < len(defenses.of(Fitted)):
        raise CloBenchError("A fitted defense can be named only once in a run.")
    limit, size = whole_number("limit", limit, 2), whole_number("size", size, 1)
    refuse_inside(folder, dataset)

    source, split, test_source = data.open_splits(dataset, limit)
    with seeded(0, where), torch.inference_mode(False):
        design = design_of(model, pretrained, size, source, defenses, mapping)
    fits_only = isinstance(design, Given) and 0 < len(defenses) == len(defenses.of(Fitted)) and not (steps or epochs)
    if fits_only and (chosen or curriculum not in (None, "none") or recipe != "default"):
        raise CloBenchError(
            "The network would stay as it is, and ignore the training options. Add --steps or --epochs."
        )
    job = Job(design, defenses, spec, recipe, chosen, fits_only, seed, precision, where, progress)
    framing, adversaries = design.framing, job.adversaries()
    with folders.claimed(folder, progress):
        how = design.classes, design.trained_on, design.channels_last, partial(progress, "Reading images")
        splits = data.remembered(
            key_of(locate_dataset(dataset), limit, validation, framing.size, framing.crop, mapping, design.digests),
            partial(data.read_splits, source, test_source, limit, validation, framing, *how),
        )
        job.run(splits, adversaries, folder, {"dataset": locate_dataset(dataset), "split": split})
        config = read_config(folder)
    if config.stored_images and current_team().leads:
        warnings.warn(
            f"{folder / WEIGHTS} holds copies of {config.stored_images:,} training images, which the model needs. "
            "Share it only with those who may see them.",
            stacklevel=2,
        )
    return config
