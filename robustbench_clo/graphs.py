"""CUDA graphs: a GPU runs most passes faster than Python can launch them, so they are recorded and replayed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from robustbench_clo.randomness import host_states

T = TypeVar("T")


class Recording(Generic[T]):
    """Runs `work` twice, and records a third run. It raises if a replay could take other steps than `work` would."""

    def __init__(self, work: Callable[..., T], *inputs: Tensor, pool: Any = None) -> None:
        self.inputs, self.graph = [each.clone() for each in inputs], torch.cuda.CUDAGraph()
        stream, outer = _stream_on(inputs[0].device), torch.cuda.current_stream(inputs[0].device)
        stream.wait_stream(outer)
        try:
            with torch.cuda.stream(stream):
                work(*self.inputs)  # which may still set things up
                with _on_the_device_alone():
                    work(*self.inputs)
                self.graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._output = work(*self.inputs)
                finally:
                    self.graph.capture_end()
        finally:
            outer.wait_stream(stream)

    def __call__(self, *inputs: Tensor) -> T:
        """Shorter batches leave the rest as it was. The next call overwrites the output."""
        for recorded, given in zip(self.inputs, inputs, strict=True):
            recorded[: len(given)] = given
        self.graph.replay()
        return self._output


class Recordings:
    """A classifier's passes without gradients, with one recording for each shape."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[int, ...], Recording[Tensor]] = {}

    def run(self, classifier: Callable[[Tensor], Tensor], images: Tensor, count: int) -> Tensor:
        """The logits, from a recording of `count` images."""
        if (shape := (count, *images.shape[1:])) not in self._by_shape:
            pool = next((each.graph.pool() for each in self._by_shape.values()), None)
            batch = images[torch.arange(count, device=images.device) % len(images)]
            # Outside the search's context, where a voting model would choose the slices to run.
            self._by_shape[shape] = Context().run(lambda: Recording(classifier, batch, pool=pool))
        return self._by_shape[shape](images)[: len(images)].clone()


@cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_the_device_alone() -> Iterator[None]:
    """Python can branch on a value only by waiting for the device, or by drawing it."""
    before, states = torch.cuda.get_sync_debug_mode(), host_states()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if host_states() != states:
        raise RuntimeError("the work draws random numbers on the CPU")
