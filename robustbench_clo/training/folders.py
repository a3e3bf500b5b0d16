"""Locks and writes a run's model folder. A run never overwrites another program's files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import LOCK, remove_drafts, write_whole
from robustbench_clo.core.types import Progress
from robustbench_clo.models.folder import (
    CHECKPOINTS,
    CONFIG,
    TRAINED_ON,
    WEIGHTS,
    ModelConfig,
    is_model_folder,
    is_unfinished,
    load_weights,
    read_config,
    save_config,
    save_weights,
)
from robustbench_clo.models.wrappers import Described
from robustbench_clo.plotting.plots import history_figure
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.training.schedule import RunLog

PLOT = "history.png"


@contextmanager
def claimed(folder: Path, progress: Progress) -> Iterator[None]:
    """Lock the folder, waiting if another run has it. This fails before any work if the folder cannot be written."""
    workers = current_workers()
    with ExitStack() as stack:
        if workers.leads:
            with explained(f"The model cannot be written to {folder}", "Choose another --out."):
                _refuse_foreign_files(folder)
                folder.mkdir(parents=True, exist_ok=True)
                lock = FileLock(folder / LOCK)
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    progress(f"Waiting for another run in {folder}", 1)
                    stack.enter_context(lock.acquire())
                remove_drafts(folder)
        workers.require_shared(folder)
        yield
    if workers.leads:
        with suppress(OSError):  # removing the lock is safe, since later runs only reuse the finished model
            (folder / LOCK).unlink()


def _refuse_foreign_files(folder: Path) -> None:
    for name in (WEIGHTS, TRAINED_ON, PLOT):
        # With the tests in this order, a run that is just finishing is not mistaken for another program.
        if (folder / name).exists() and not is_unfinished(folder) and not is_model_folder(folder):
            raise CloBenchError(f"{folder} already holds a {name} of another program. Choose another --out.")
    for name in CHECKPOINTS:
        if _has_our_log(folder / name) is False:
            raise CloBenchError(f"{folder} already holds a {name} of another program. Choose another --out.")
    if is_model_folder(folder):
        read_config(folder)


def _has_our_log(path: Path) -> bool | None:
    """Tell whether a checkpoint is ours. The answer is None for an unreadable file, which may be ours but damaged."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return "log" in (file.metadata() or {})
    return None


def reuse(folder: Path, log: RunLog, model: Described) -> ModelConfig:
    """Load a finished folder's weights into the model and return its config, unless it is from a different run."""
    config = read_config(folder)
    fix = f"Choose another --out, or move its {CONFIG}, {WEIGHTS}, {TRAINED_ON} and {PLOT} away to train again."
    if not log.is_run_of(config):
        raise CloBenchError(f"{folder} holds a model trained with other settings, code or data. {fix}")
    with explained(f"The model in {folder} cannot be loaded", fix):
        load_weights(folder, model)
    return config


def finish(folder: Path, model: Described, config: ModelConfig) -> None:
    """Write the model's files, and remove its checkpoints."""
    with explained(f"The model cannot be written to {folder}", "Free some space, and run again."):
        if is_new := not is_model_folder(folder):
            if config.history:
                write_whole(folder / PLOT, history_figure(config.history, config.checks))
            save_weights(folder, model)
        save_config(folder, config)
        for name in CHECKPOINTS:
            if is_new or _has_our_log(folder / name):
                (folder / name).unlink(missing_ok=True)
