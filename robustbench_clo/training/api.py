"""`train`: checks the options, reads the data, runs the course and writes the model folder."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustbench_clo.curricula import Curriculum
from robustbench_clo.curricula.specs import Spec
from robustbench_clo.data.seen import recording
from robustbench_clo.engine import choose_device
from robustbench_clo.errors import CloBenchError, explained, whole_number
from robustbench_clo.files import digest_of, key_of, seed_of, write_whole
from robustbench_clo.models.architectures import require_trainable
from robustbench_clo.models.folder import (
    CHECKPOINT,
    WEIGHTS,
    Config,
    is_model_folder,
    load_folder,
    read_config,
    save_config,
    save_weights,
)
from robustbench_clo.models.wrappers import Described, resizing
from robustbench_clo.plots import history_figure
from robustbench_clo.protocols import Progress
from robustbench_clo.randomness import seeded
from robustbench_clo.recipe import locate_dataset
from robustbench_clo.registry import load_installed_defense
from robustbench_clo.training import course, data
from robustbench_clo.training.controller import Controller
from robustbench_clo.training.loop import Trainer, score
from robustbench_clo.training.model import design_for
from robustbench_clo.training.settings import check_choices, choose_settings
from robustbench_clo.tuning import has_bfloat16

PLOT = "history.png"


def train(
    model: str,
    dataset: Any,
    out: str | os.PathLike[str],
    *,
    defense: str | None = None,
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
    seed: int = 0,
    device: str | None = None,
    progress: Progress = lambda stage, share: None,
) -> Config:
    """Train a network into the folder `out`, and return what its config holds. A second call resumes or reuses it.

    The options are those of `clo-bench train`. `dataset` may also be a pair (images, labels) or a Dataset.
    """
    numbers = {"steps": steps, "epochs": epochs, "learning_rate": learning_rate, "batch_size": batch_size}
    given = check_choices(recipe, {**numbers, "optimizer": optimizer, "weight_decay": weight_decay, "augment": augment})
    spec, where, folder = Spec.parse(curriculum), choose_device(device), Path(out).expanduser()
    dtype, seed = _dtype(precision, where), whole_number("seed", seed, 0) or 0
    if validation is not None and not 0 <= validation <= 0.5:
        raise CloBenchError(f"--validation {validation} is out of range: give a share from 0 to 0.5.")
    require_trainable(model)
    plugin = load_installed_defense(defense) if defense else None
    data.refuse_inside(folder, dataset)
    _claim(folder)

    source, split, test_source = data.open_splits(dataset)
    limit = whole_number("limit", limit, 2)
    rows, names = source.select(limit, 0), data.class_names_of(source)
    with seeded(0, where):
        design = design_for(model, pretrained, whole_number("size", size, 1), source, plugin)
    framing, reading = design.framing, partial(progress, "Reading images")
    # Without a test split, the validation images are also the ones that `evaluate` scores.
    most = data.MAX_VALIDATION if validation is None and test_source else len(rows)
    kept, apart = data.set_apart(source, rows, 0.1 if validation is None else validation, most)
    seen: set[int] = set()
    training, held_out = (
        data.read(recording(source, seen), kept, framing, reading),
        data.read(source, apart, framing, reading),
    )
    test = data.read_test(test_source, limit, names, framing, reading) if test_source else None

    with seeded(seed_of(seed, "weights"), where), torch.inference_mode(False), torch.enable_grad():
        start = design.start(names, training.images)
        settings = choose_settings(
            recipe,
            given,
            images=len(training),
            pixels=framing.network_pixels,
            batch_norm=any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in start.modules()),
            pretrained=design.pretrained,
            shuffled=spec.name == "none",
        )
        run: dict[str, Any] = {
            "architecture": design.architecture,
            "small_stem": design.small_stem,
            "class_names": names,
            "curriculum": spec.stored(),
            "seed": seed,
            "settings": settings.model_dump(mode="json") | {"recipe": recipe, "pretrained": design.pretrained},
        }
        if design.defense:
            run |= {"defense": design.defense, "network_size": design.size}
        # The bytes as they lie in memory. The device and its precision are left out, so that a run can move.
        key = key_of(
            run, design.size, precision, digest_of(training.images.permute(0, 2, 3, 1)), digest_of(training.labels)
        )

        def classifier(network: Described) -> nn.Module:
            return resizing(network, None if design.defense else framing.upscale).to(where)

        @cache
        def sampler_of(spec: Spec) -> Curriculum:
            sizes, report = (settings.batch_size, settings.steps), partial(progress, "Measuring images")
            return spec.sampler(training.images, training.labels, *sizes, seed, str(where), report)

        if is_model_folder(folder):
            run, trained = _finished(folder, key).model_dump(), load_folder(folder)
        else:
            trainer, trained = Trainer(classifier(start), training, settings, seed, where, dtype), start
            log, controller = course.resume(folder, key, trainer), Controller(spec, trainer, sampler_of)
            sampler_of(spec)
            course.run(log, trainer, controller, held_out, folder, partial(progress, "Training"))
            run["settings"] |= {"precision": str(dtype).removeprefix("torch."), "device": where.type}
            run |= log.model_dump(include={"key", "history", "checks", "seconds"})
            run["preprocessing"], trained.trained_on = trained.preprocessing, frozenset(seen)
    progress("Testing", 0)
    # Also for a finished folder, since the data may have moved or gained other test images.
    run |= {
        "dataset": locate_dataset(dataset),
        "split": split,
        "images": {"training": len(training), "validation": len(held_out), "test": len(test or ())},
        "test_accuracy": score(classifier(trained).eval(), test, where)[1] if test else None,
    }
    config = Config(**run)
    with explained(f"The model cannot be written to {folder}", "Free some space, and run again."):
        if not is_model_folder(folder):
            write_whole(folder / PLOT, history_figure(config.history, config.checks))
            save_weights(folder, trained)
        save_config(folder, config)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    return config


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
