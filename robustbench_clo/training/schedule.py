"""Runs a trainer through its steps, keeps the history, and writes checkpoints from which a killed run resumes."""

import math
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import digest_of, key_of, write_whole
from robustbench_clo.core.types import Progress
from robustbench_clo.models.folder import CHECKPOINTS, FitnessCheck, HistoryPoint, ModelConfig
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.training.controller import Controller
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.loop import Diverged, Trainer

CHECKPOINT_SECONDS = 30
HISTORY_POINTS = 20


class RunLog(BaseModel):
    """The progress of a run, which each checkpoint stores."""

    key: str
    start_loss: float | None = None
    step: int = 0
    seconds: float = 0.0
    history: list[HistoryPoint] = []
    checks: list[FitnessCheck] = []
    recent: list[tuple[float, float]] = []
    """The loss and accuracy of each batch since the last point of the history."""

    def is_run_of(self, stored: RunLog | ModelConfig) -> bool:
        """Tell whether a checkpoint or a finished model comes from the same run as this log."""
        if self.start_loss is None or stored.start_loss is None:
            return self.key == stored.key
        return self.key == stored.key and math.isclose(self.start_loss, stored.start_loss, rel_tol=1e-4, abs_tol=1e-6)


def resume(folder: Path, new: RunLog, trainer: Trainer | None) -> RunLog:
    """Restore the trainer from the last checkpoint, or from the one before if that is damaged, and return its log."""
    last, before = (folder / name for name in CHECKPOINTS)
    try:
        log, state = _read(last) if last.exists() or before.exists() else (new, {})
    except CloBenchError:
        if not before.exists():
            raise
        log, state = _read(before)
        last.unlink(missing_ok=True)  # or the next save would move it over the intact one
    if not new.is_run_of(log):
        raise CloBenchError(
            f"{folder} holds an unfinished run with other settings, code or data. "
            f"Repeat its command, or choose another --out. To give that run up, remove its {' and '.join(CHECKPOINTS)}."
        )
    current_workers().require_same(str(log.step))
    if trainer and state:
        trainer.restore(state)
    return log


def _read(path: Path) -> tuple[RunLog, dict[str, Tensor]]:
    with explained(f"{path} is damaged, or another program's", "Move that file away, or choose another --out."):
        with safetensors.safe_open(path, "pt") as file:
            metadata, state = file.metadata(), safetensors.torch.load_file(path)
        if "digest" in metadata and metadata["digest"] != _digest(metadata["log"], state):
            raise ValueError("its content is not what was written")
        return RunLog.model_validate_json(metadata["log"]), state


def _digest(log: str, state: dict[str, Tensor]) -> str:
    return key_of(log, {name: digest_of(tensor.flatten().view(torch.uint8)) for name, tensor in state.items()})


def run(
    log: RunLog, trainer: Trainer, controller: Controller, validation: Labelled, folder: Path, progress: Progress
) -> None:
    """Train from the log's step to the last one, updating the log."""
    steps, leads = trainer.settings.steps, current_workers().leads
    points = {-(-steps * point // HISTORY_POINTS) for point in range(1, HISTORY_POINTS + 1)}
    saved = counted = time.perf_counter()
    try:
        while log.step < steps:
            log.checks += controller.check(log.step, log.checks)
            log.recent.append(trainer.step(log.step, controller.sampler(log.checks).batch(log.step)))
            log.step += 1
            if log.step in points:
                log.history.append(_point(log, trainer, validation))
                log.recent = []
            now = time.perf_counter()
            log.seconds, counted = log.seconds + now - counted, now
            if leads and (now - saved >= CHECKPOINT_SECONDS or log.step == steps):
                save(log, trainer.state(), folder)
                saved = time.perf_counter()
            progress("Training", log.step / steps)
    except Diverged:
        for name in CHECKPOINTS:  # resuming would diverge again, and they would block a run with a lower rate
            (folder / name).unlink(missing_ok=True)
        raise


def save(log: RunLog, state: dict[str, Tensor], folder: Path) -> None:
    """Write a checkpoint, and keep the one before it as a backup."""
    last, before = (folder / name for name in CHECKPOINTS)
    with explained(f"A checkpoint cannot be written to {folder}", "Free some space, and run again."):
        with suppress(FileNotFoundError):
            last.replace(before)
        text = log.model_dump_json()
        write_whole(last, safetensors.torch.save(state, {"log": text, "digest": _digest(text, state)}))


def _point(log: RunLog, trainer: Trainer, validation: Labelled) -> HistoryPoint:
    loss, accuracy = trainer.score(validation) if len(validation) else (None, None)
    return HistoryPoint(
        step=log.step,
        learning_rate=trainer.settings.rate(log.step - 1),
        loss=fmean(loss for loss, _ in log.recent),
        accuracy=fmean(accuracy for _, accuracy in log.recent),
        regularization_loss=trainer.regularization_loss(),
        validation_loss=loss,
        validation_accuracy=accuracy,
        sparsity=trainer.sparsity(),
    )
