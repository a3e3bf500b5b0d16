"""The processes that `torchrun` started for one command. Outside `workers`, a process is a team of one."""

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

PATIENCE = timedelta(days=30)
"""A worker may wait for another's whole training run. A dead one is noticed at once, by its closed connection."""


@dataclass(frozen=True)
class Workers:
    """Every worker must call the methods that communicate, in the same order."""

    rank: int = 0
    size: int = 1
    _group: Callable[[], Any] = lambda: None

    @property
    def group(self) -> Any:
        """Our own, since a user's may take no CPU tensors, or give up after minutes."""
        return self._group()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share[T](self, items: Sequence[T]) -> list[T]:
        """This worker's. Each round starts one worker later, so that a cost which repeats in the list is spread."""
        return [item for at, item in enumerate(items) if (at + at // self.size) % self.size == self.rank]

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value. They travel as JSON, since torch's own way would unpickle."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        lengths = self.total(len(text) * (torch.arange(self.size) == self.rank)).tolist()
        start, joined = sum(lengths[: self.rank]), torch.zeros(sum(lengths), dtype=torch.uint8)
        joined[start : start + len(text)] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        return [json.loads(part.numpy().tobytes()) for part in self.total(joined).split(lengths)]

    def merge[T](self, found: dict[int, T]) -> list[T]:
        """All workers' values, in the order of their keys."""
        pairs = dict(pair for part in self.gather(list(found.items())) for pair in part)
        return [pairs[key] for key in sorted(pairs)]

    def total(self, values: Tensor) -> Tensor:
        """Sums in place."""
        if self.size > 1:
            with _communicating():
                dist.all_reduce(values, group=self.group)
        return values

    def broadcast(self, values: Tensor) -> Tensor:
        """Overwrites them with the leader's."""
        if self.size > 1:
            with _communicating():
                dist.broadcast(values, 0, self.group)
        return values

    def wait(self) -> None:
        self.total(torch.zeros(1))

    def group_for(self, device: torch.device) -> Any:
        """For gradients: the default group, unless workers share a GPU or have none, which NCCL refuses."""
        own_gpu = device.type == "cuda" and device.index in (None, torch.cuda.current_device())
        enough = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
        return None if all(self.gather(own_gpu and enough)) else self.group

    def require_same(self, key: str) -> None:
        if len(set(self.gather(key))) > 1:
            raise CloBenchError(
                "The workers see different models, data or options. Give each machine the same files and command."
            )

    def require_shared(self, folder: Path) -> None:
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


_workers: ContextVar[Workers | None] = ContextVar("team", default=None)
_failed = threading.Event()


def current_workers() -> Workers:
    return _workers.get() or Workers()


@contextmanager
def workers() -> Iterator[Workers]:
    """Inside, `evaluate`, `train`, `ablate` and `study` share their work among the processes of `torchrun`."""
    with explained("The workers cannot reach each other", "Check torchrun's address and port."):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ and not dist.is_initialized():
            if gpus := torch.cuda.device_count():
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            nccl = gpus and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=PATIENCE)
            atexit.register(_leave)  # a second set-up would meet the first one's stale addresses
        workers = _workers_in(dist.group.WORLD) if dist.is_available() and dist.is_initialized() else Workers()
    try:
        with as_workers(workers):
            yield workers
    except BaseException:
        _failed.set()
        raise


@cache
def _workers_in(world: object) -> Workers:
    # Held weakly: a group that outlives `_leave` keeps its threads, which can abort Python as it exits.
    group = weakref.ref(dist.new_group(backend="gloo", timeout=PATIENCE))
    return Workers(dist.get_rank(), dist.get_world_size(), group)


def _leave() -> None:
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
    token = _workers.set(workers)
    try:
        yield workers
    finally:
        _workers.reset(token)


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost from error
