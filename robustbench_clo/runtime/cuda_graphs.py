"""CUDA graphs: a GPU runs most passes faster than Python can launch them, so they are recorded and replayed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.core.randomness import host_states


class CudaGraph[T]:
    """Runs `work` twice, and records a third run. It raises if a replay could take other steps than `work` would."""

    def __init__(self, work: Callable[..., T], *inputs: Tensor, beside: CudaGraph[Any] | None = None) -> None:
        """It shares the memory of the one `beside` it, and the two must be dropped together.

        Unrelated ones get streams of their own, since a graph that is dropped frees its stream's cuBLAS workspace.
        """
        device = inputs[0].device
        self.inputs, self.graph = [each.clone() for each in inputs], torch.cuda.CUDAGraph()
        self.stream: torch.cuda.Stream = beside.stream if beside else torch.cuda.Stream(device)
        stream, outer = self.stream, torch.cuda.current_stream(device)
        stream.wait_stream(outer)
        try:
            with torch.cuda.stream(stream):
                work(*self.inputs)  # which may still set things up
                with _on_the_device_alone():
                    work(*self.inputs)
                free, total = torch.cuda.mem_get_info(device)
                if not beside or free < total / 2:
                    torch.cuda.empty_cache()  # which is slow, but cannot be done while recording
                self.graph.capture_begin(beside.graph.pool() if beside else None, capture_error_mode="thread_local")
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


class CudaGraphs:
    """A classifier's passes without gradients, with one recording for each shape."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[int, ...], CudaGraph[Tensor]] = {}

    def run(self, classifier: Callable[[Tensor], Tensor], images: Tensor, count: int) -> Tensor:
        """The logits, from a recording of `count` images."""
        if (shape := (count, *images.shape[1:])) not in self._by_shape:
            batch = images[torch.arange(count, device=images.device) % len(images)]
            earlier, self._by_shape = self._by_shape, {}  # if this one fails, all are dropped
            # Outside the search's context, where a voting model would choose the slices to run.
            graph = Context().run(lambda: CudaGraph(classifier, batch, beside=next(iter(earlier.values()), None)))
            self._by_shape = earlier | {shape: graph}
        return self._by_shape[shape](images)[: len(images)].clone()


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
