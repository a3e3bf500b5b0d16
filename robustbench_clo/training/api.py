"""`train`: checks the options, reads the data, runs the course and writes the model folder."""

import os
import time
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustbench_clo.chains import Chain
from robustbench_clo.curricula import Curriculum
from robustbench_clo.curricula.specs import Spec
from robustbench_clo.data.labels import LabelMap, read_label_map
from robustbench_clo.engine import choose_device, exact_cuda
from robustbench_clo.errors import CloBenchError, explained, whole_number
from robustbench_clo.files import key_of, seed_of, write_whole
from robustbench_clo.models.architectures import require_trainable
from robustbench_clo.models.defended import Defended
from robustbench_clo.models.folder import (
    CHECKPOINT,
    WEIGHTS,
    Config,
    is_model_folder,
    load_weights,
    read_config,
    save_config,
    save_weights,
)
from robustbench_clo.models.modes import borrowed
from robustbench_clo.models.wrappers import resizing
from robustbench_clo.plots import history_figure
from robustbench_clo.protocols import Fitted, Hardening, Progress
from robustbench_clo.randomness import seeded
from robustbench_clo.recipe import locate_dataset
from robustbench_clo.training import course, data
from robustbench_clo.training.controller import Controller
from robustbench_clo.training.given import Given, design_of, is_trained
from robustbench_clo.training.loop import Trainer, score
from robustbench_clo.training.settings import check_choices, choose_settings
from robustbench_clo.tuning import has_bfloat16

PLOT = "history.png"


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
    dtype, seed = _dtype(precision, where), whole_number("seed", seed, 0) or 0
    if validation is not None and not 0 <= validation <= 0.5:
        raise CloBenchError(f"--validation {validation} is out of range: give a share from 0 to 0.5.")
    if not is_trained(model):
        require_trainable(model := str(model))
    defenses, mapping = Chain.load_installed(defense), None if label_map is None else read_label_map(label_map)
    if len({type(link.instance) for link in defenses.of(Fitted)}) < len(defenses.of(Fitted)):
        raise CloBenchError("A fitted defense can be named only once in a run.")
    limit, size = whole_number("limit", limit, 2), whole_number("size", size, 1)
    data.refuse_inside(folder, dataset)
    _claim(folder)

    source, split, test_source = data.open_splits(dataset)
    with seeded(0, where), torch.inference_mode(False):
        design = design_of(model, pretrained, size, source, defenses, mapping)
    framing, names = design.framing, design.classes.names
    fits_only = isinstance(design, Given) and 0 < len(defenses) == len(defenses.of(Fitted)) and not (steps or epochs)
    if fits_only and (chosen or curriculum not in (None, "none") or recipe != "default"):
        raise CloBenchError(
            "The network would stay as it is, and ignore the training options. Add --steps or --epochs."
        )
    with seeded(seed_of(seed, "adversaries"), where), torch.inference_mode(False):
        adversaries = [link.instance.adversary(framing.size, len(names)) for link in defenses.of(Hardening)]
    reading = partial(progress, "Reading images")
    how = design.classes, design.trained_on, design.channels_last
    splits = data.remembered(
        key_of(locate_dataset(dataset), limit, validation, framing.size, framing.crop, mapping, design.digests),
        partial(data.read_splits, source, test_source, limit, validation, framing, *how, reading),
    )
    training = splits.training

    with seeded(seed_of(seed, "weights"), where), torch.inference_mode(False), torch.enable_grad():
        trained = design.start(training.images)
        classifier = resizing(trained, None if isinstance(trained, Defended) else framing.upscale).to(where)
        settings = choose_settings(
            recipe,
            chosen,
            images=len(training),
            pixels=framing.network_pixels,
            batch_norm=any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in trained.modules()),
            pretrained=design.pretrained,
            shuffled=spec.name == "none",
        )
        used = {"steps": 0} if fits_only else settings.model_dump(mode="json")
        run: dict[str, Any] = design.described() | {
            "class_names": names,
            "curriculum": spec.stored(),
            "seed": seed,
            "settings": used | {"recipe": recipe, "pretrained": design.pretrained},
        }
        # The device and its precision are left out, so that a run can move.
        log = course.Log(key=key_of(run, design.size, precision, *training.digests, *design.digests))

        @cache
        def sampler_of(spec: Spec) -> Curriculum:
            sizes, report = (settings.batch_size, settings.steps), partial(progress, "Measuring images")
            return spec.sampler(training.images, training.labels, *sizes, seed, str(where), report)

        if is_model_folder(folder):
            run = _finished(folder, log.key).model_dump()
            with explained(f"The model in {folder} cannot be loaded", "Delete it, or choose another --out."):
                load_weights(folder, trained)
        else:
            if not fits_only:
                trainer = Trainer(classifier, training, settings, seed, where, dtype, adversaries)
                log, controller = course.resume(folder, log.key, trainer), Controller(spec, trainer, sampler_of)
                started = time.perf_counter()
                sampler_of(spec)
                log.seconds += time.perf_counter() - started
                course.run(log, trainer, controller, splits.validation, folder, partial(progress, "Training"))
            log.seconds += _fit(defenses, classifier, training, seed, where, progress)
            run["settings"] |= {"precision": str(dtype).removeprefix("torch."), "device": where.type}
            run |= log.model_dump(include={"key", "history", "checks", "seconds"})
            run["preprocessing"], trained.trained_on = trained.preprocessing, trained.trained_on | splits.fingerprints
        # Also for a finished folder, since the data may have moved or gained other test images.
        run |= {
            "dataset": locate_dataset(dataset),
            "split": split,
            "images": splits.counts,
            "majority": splits.majority,
        }
        if run.get("test_key") != (test_key := key_of(splits.test.digests if splits.test else None)):
            progress("Testing", 0)
            with explained("The trained model failed on the test images"):
                accuracy = score(classifier.eval(), splits.test, where)[1] if splits.test else None
            run |= {"test_accuracy": accuracy, "test_key": test_key}
    config = Config(**run)
    with explained(f"The model cannot be written to {folder}", "Free some space, and run again."):
        if not is_model_folder(folder):
            if config.history:
                write_whole(folder / PLOT, history_figure(config.history, config.checks))
            save_weights(folder, trained)
        save_config(folder, config)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    return config


def _fit(
    defenses: Chain, classifier: nn.Module, training: data.Labelled, seed: int, device: torch.device, progress: Progress
) -> float:
    """Fit the defenses that ask for it, from the network outwards. Returns the seconds that it took."""
    started = time.perf_counter()
    for link in reversed(defenses.of(Fitted)):
        with (
            borrowed(classifier, device),
            seeded(seed_of(seed, "fit"), device),
            exact_cuda(device),
            explained(f"{link.name} could not be fitted"),
        ):
            link.instance.fit_to(
                classifier, training.images, training.labels, partial(progress, f"Fitting {link.name}")
            )
    return time.perf_counter() - started


def _dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision not in (None, "float32", "bfloat16"):
        raise CloBenchError(f"--precision {precision} is unknown. Give float32 or bfloat16.")
    return torch.bfloat16 if precision == "bfloat16" or (precision is None and has_bfloat16(device)) else torch.float32


def _claim(folder: Path) -> None:
    """Fail before any work if the folder cannot be written, or holds something that is not ours."""
    if is_model_folder(folder):
        read_config(folder)
        return
    for name in () if (folder / CHECKPOINT).exists() else (WEIGHTS, PLOT):
        if (folder / name).exists():
            raise CloBenchError(f"{folder} already holds a {name} of another program. Choose another --out.")
    with explained(f"The model cannot be written to {folder}", "Choose another --out."):
        write_whole(folder / ".writable", b"")
        (folder / ".writable").unlink()


def _finished(folder: Path, key: str) -> Config:
    config = read_config(folder)
    if config.key != key:
        raise CloBenchError(
            f"{folder} holds a model trained with other settings or data. Delete it, or choose another --out."
        )
    return config
