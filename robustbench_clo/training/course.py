"""Takes a trainer through its steps, with a history, and checkpoints from which a killed run goes on."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import safetensors.torch
from pydantic import BaseModel

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.files import write_whole
from robustbench_clo.models.folder import CHECKPOINT, Check, Point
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


def resume(folder: Path, key: str, trainer: Trainer) -> Log:
    path = folder / CHECKPOINT
    if not path.exists():
        return Log(key=key)
    with explained(f"{path} is damaged", "Delete it to start again."), safetensors.safe_open(path, "pt") as file:
        log = Log.model_validate_json(file.metadata()["log"])
        if log.key != key:
            raise CloBenchError(
                f"{folder} holds an unfinished run with other settings or data. "
                "Repeat its command, delete the folder, or choose another --out."
            )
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
    steps = trainer.settings.steps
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
            if now - saved >= CHECKPOINT_SECONDS or log.step == steps:
                _save(log, trainer, folder)
                saved = time.perf_counter()
            report(log.step / steps)
    except Diverged:
        (folder / CHECKPOINT).unlink(missing_ok=True)  # it leads only here, and would block a run with a lower rate
        raise


def _save(log: Log, trainer: Trainer, folder: Path) -> None:
    with explained(f"A checkpoint cannot be written to {folder}", "Free some space, and run again."):
        write_whole(folder / CHECKPOINT, safetensors.torch.save(trainer.state(), {"log": log.model_dump_json()}))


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
