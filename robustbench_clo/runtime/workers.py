"""Shares work among the processes that `torchrun` started. Outside a `workers()` block, a process works alone."""

import atexit
import json
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError, WorkerLost, explained
from robustbench_clo.core.files import write_whole

TIMEOUT = timedelta(days=30)
"""The timeout is long, as a worker may wait out another's whole training run. A dead worker is noticed at once."""


@dataclass(frozen=True)
class Workers:
    """This process's place among the workers. All of them must call the methods that communicate in the same order."""

    rank: int = 0
    size: int = 1
    _group: Callable[[], Any] = lambda: None

    @property
    def group(self) -> Any:
        """Our own process group, since the user's may not take CPU tensors, or may time out after minutes."""
        return self._group()

    @property
    def leads(self) -> bool:
        """Whether this is the first worker, which writes the files that all workers share."""
        return self.rank == 0

    def share[T](self, items: Sequence[T]) -> list[T]:
        """Return this worker's items. Each round of dealing starts one worker later, to spread periodic costs."""
        return [item for at, item in enumerate(items) if (at + at // self.size) % self.size == self.rank]

    def gather(self, value: Any) -> list[Any]:
        """Return every worker's value. Values travel as JSON, since torch's `all_gather_object` would unpickle."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        lengths = self.total(len(text) * (torch.arange(self.size) == self.rank)).tolist()
        start, joined = sum(lengths[: self.rank]), torch.zeros(sum(lengths), dtype=torch.uint8)
        joined[start : start + len(text)] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        return [json.loads(part.numpy().tobytes()) for part in self.total(joined).split(lengths)]

    def merge[T](self, found: dict[int, T]) -> list[T]:
        """Combine all workers' dictionaries, and return the values in the order of their keys."""
        pairs = dict(pair for part in self.gather(list(found.items())) for pair in part)
        return [pairs[key] for key in sorted(pairs)]

    def total(self, values: Tensor) -> Tensor:
        """Sum a tensor over all workers, in place."""
        if self.size > 1:
            with _communicating():
                dist.all_reduce(values, group=self.group)
        return values

    def broadcast(self, values: Tensor) -> Tensor:
        """Overwrite a tensor with the first worker's, in place."""
        if self.size > 1:
            with _communicating():
                dist.broadcast(values, 0, self.group)
        return values

    def wait(self) -> None:
        """Block until all workers have got here."""
        self.total(torch.zeros(1))

    def group_for(self, device: torch.device) -> Any:
        """Choose the process group for gradients: the default one (None) if each worker has a GPU of its own.

        Otherwise it is our Gloo group, since NCCL refuses workers that share a GPU or have none.
        """
        own_gpu = device.type == "cuda" and device.index in (None, torch.cuda.current_device())
        enough = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
        return None if all(self.gather(own_gpu and enough)) else self.group

    def require_same(self, key: str) -> None:
        """Raise an error unless all workers pass the same key."""
        if len(set(self.gather(key))) > 1:
            raise CloBenchError(
                "The workers see different models, data or options. Give each machine the same files and command."
            )

    def require_shared(self, folder: Path) -> None:
        """Raise an error unless all workers see a file that the first one writes to this folder."""
        if self.size == 1:
            return
        token = folder / self.gather(f".{uuid.uuid4().hex}.token")[0]
        if self.leads:
            with explained(f"{folder} cannot be written", "Choose another --out."):
                write_whole(token, b"")
        self.wait()
        seen = self.gather(token.exists())
        if self.leads:
            token.unlink()
        if not all(seen):
            raise CloBenchError(f"Worker {seen.index(False)} has another --out. Give all workers one shared folder.")


_workers: ContextVar[Workers | None] = ContextVar("workers", default=None)
_failed = threading.Event()


def current_workers() -> Workers:
    """Return the workers of the enclosing `workers()` block, or a single worker outside one."""
    return _workers.get() or Workers()


@contextmanager
def workers() -> Iterator[Workers]:
    """Share the work of `evaluate`, `train`, `ablate` and `study` among the processes that `torchrun` started.

    Inside the block, all processes must make the same calls with the same `out`, and all get the result. A process
    group that is already set up is used. Without one, and without `torchrun`, there is a single worker.

    Returns:
        A context manager, whose value has this process's `rank` and the number of workers as `size`.

    Example:
        >>> import robustbench_clo as clo
        >>> with clo.workers() as group:  # start the script with `torchrun --nproc-per-node 2` to get two
        ...     print(f"worker {group.rank} of {group.size}")
        worker 0 of 1
    """
    with explained("The workers cannot reach each other", "Check torchrun's address and port."):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ and not dist.is_initialized():
            if gpus := torch.cuda.device_count():
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            nccl = gpus and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=TIMEOUT)
            # The group lasts until exit, since setting it up again would find the first one's stale addresses.
            atexit.register(_shut_down)
        workers = _workers_in(dist.group.WORLD) if dist.is_available() and dist.is_initialized() else Workers()
    try:
        with as_workers(workers):
            yield workers
    except BaseException:
        _failed.set()
        raise


@cache
def _workers_in(world: object) -> Workers:
    # The reference is weak, as a group that outlives `_shut_down` keeps its threads, which can abort Python on exit.
    group = weakref.ref(dist.new_group(backend="gloo", timeout=TIMEOUT))
    return Workers(dist.get_rank(), dist.get_world_size(), group)


def _shut_down() -> None:
    _workers_in.cache_clear()
    if not dist.is_initialized():
        return
    if (_failed.is_set() or hasattr(sys, "last_exc")) and "nccl" in dist.get_backend():
        # An orderly end waits for NCCL's pending work, which the other workers may never join.
        dist.distributed_c10d._abort_process_group()
    else:
        dist.destroy_process_group()


@contextmanager
def as_workers(workers: Workers) -> Iterator[Workers]:
    """Make `current_workers()` return these workers inside the block."""
    with _workers.set(workers):
        yield workers


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost from error
