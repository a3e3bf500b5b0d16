"""Takes a trainer through its steps, with a history, and checkpoints from which a killed run goes on."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.files import write_whole
from robustbench_clo.models.folder import CHECKPOINTS, Check, Point
from robustbench_clo.team import current_team
from robustbench_clo.training.controller import Controller
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.loop import Diverged, Trainer

CHECKPOINT_SECONDS = 30
POINTS = 20


class Log(BaseModel):
    key: str
    step: int = 0
    seconds: float = 0.0
    history: list[Point] = []
    checks: list[Check] = []
    recent: list[tuple[float, float]] = []
    """Loss and accuracy of each batch since the last point."""


def resume(folder: Path, key: str, trainer: Trainer | None) -> Log:
    """From the last checkpoint, or from the one before if that is damaged."""
    found = [folder / name for name in CHECKPOINTS if (folder / name).exists()]
    for path in found[:-1]:
        with suppress(safetensors.SafetensorError):
            return _restore(path, key, trainer)
    if not found:
        return Log(key=key)
    with explained(f"{found[-1]} is damaged", f"Delete {folder} to start again."):
        return _restore(found[-1], key, trainer)


def _restore(path: Path, key: str, trainer: Trainer | None) -> Log:
    with safetensors.safe_open(path, "pt") as file:
        log = Log.model_validate_json(file.metadata()["log"])
    if log.key != key:
        raise CloBenchError(
            f"{path.parent} holds an unfinished run with other settings or data. "
            "Repeat its command, delete the folder, or choose another --out."
        )
    if trainer:
        trainer.restore(safetensors.torch.load_file(path))
    return log


def run(
    log: Log,
    trainer: Trainer,
    controller: Controller,
    validation: Labelled,
    folder: Path,
    report: Callable[[float], None],
) -> None:
    steps, leads = trainer.settings.steps, current_team().leads
    points = {-(-steps * point // POINTS) for point in range(1, POINTS + 1)}
    saved = ticked = time.perf_counter()
    try:
        while log.step < steps:
            log.checks += controller.check(log.step, log.checks)
            log.recent.append(trainer.step(log.step, controller.sampler(log.checks).batch(log.step)))
            log.step += 1
            if log.step in points:
                log.history.append(_point(log, trainer, validation))
                log.recent = []
            now = time.perf_counter()
            log.seconds, ticked = log.seconds + now - ticked, now
            if leads and (now - saved >= CHECKPOINT_SECONDS or log.step == steps):
                save(log, trainer.state(), folder)
                saved = time.perf_counter()
            report(log.step / steps)
    except Diverged:
        for name in CHECKPOINTS:  # they lead only here, and would block a run with a lower rate
            (folder / name).unlink(missing_ok=True)
        raise


def save(log: Log, state: dict[str, Tensor], folder: Path) -> None:
    last, before = (folder / name for name in CHECKPOINTS)
    with explained(f"A checkpoint cannot be written to {folder}", "Free some space, and run again."):
        with suppress(FileNotFoundError, safetensors.SafetensorError):
            with safetensors.safe_open(last, "pt"):  # a damaged one must not replace a whole one
                pass
            last.replace(before)
        write_whole(last, safetensors.torch.save(state, {"log": log.model_dump_json()}))


def _point(log: Log, trainer: Trainer, validation: Labelled) -> Point:
    loss, accuracy = trainer.score(validation) if len(validation) else (None, None)
    return Point(
        step=log.step,
        learning_rate=trainer.settings.rate(log.step - 1),
        loss=fmean(loss for loss, _ in log.recent),
        accuracy=fmean(accuracy for _, accuracy in log.recent),
        regularization_loss=trainer.regularization_loss(),
        validation_loss=loss,
        validation_accuracy=accuracy,
        sparsity=trainer.sparsity(),
    )
