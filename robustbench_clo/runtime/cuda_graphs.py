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
    """A recording of `work` on the GPU. Recording fails if a replay could take other steps than `work` would."""

    def __init__(self, work: Callable[..., T], *inputs: Tensor, beside: CudaGraph[Any] | None = None) -> None:
        """Run `work` twice to warm up and check it, and record a third run.

        The graph shares memory and a stream with the graph `beside`, and the two must be dropped together. Unrelated
        graphs get streams of their own, since a graph that is dropped frees its stream's cuBLAS workspace.
        """
        device = inputs[0].device
        self.inputs, self.graph = [each.clone() for each in inputs], torch.cuda.CUDAGraph()
        self.stream: torch.cuda.Stream = beside.stream if beside else torch.cuda.Stream(device)
        stream, outer = self.stream, torch.cuda.current_stream(device)
        stream.wait_stream(outer)
        try:
            with torch.cuda.stream(stream):
                work(*self.inputs)  # the first run may still initialise things
                with _require_replayable():
                    work(*self.inputs)
                free, total = torch.cuda.mem_get_info(device)
                if not beside or free < total / 2:
                    torch.cuda.empty_cache()  # this is slow, but cannot be done while recording
                self.graph.capture_begin(beside.graph.pool() if beside else None, capture_error_mode="thread_local")
                try:
                    self._output = work(*self.inputs)
                finally:
                    self.graph.capture_end()
        finally:
            outer.wait_stream(stream)

    def __call__(self, *inputs: Tensor) -> T:
        """Replay the graph. A shorter batch keeps earlier inputs after it, and the next call overwrites the output."""
        for recorded, given in zip(self.inputs, inputs, strict=True):
            recorded[: len(given)] = given
        self.graph.replay()
        return self._output


class CudaGraphs:
    """Replays a classifier's forward passes without gradients, from one recording for each shape of batch."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[int, ...], CudaGraph[Tensor]] = {}

    def run(self, classifier: Callable[[Tensor], Tensor], images: Tensor, count: int) -> Tensor:
        """Return the images' logits, using a recording whose batch holds `count` images."""
        if (shape := (count, *images.shape[1:])) not in self._by_shape:
            batch = images[torch.arange(count, device=images.device) % len(images)]
            earlier, self._by_shape = self._by_shape, {}  # if this recording fails, all are dropped
            # An empty context hides the slice cache, with which a voting model would run only some slices.
            graph = Context().run(lambda: CudaGraph(classifier, batch, beside=next(iter(earlier.values()), None)))
            self._by_shape = earlier | {shape: graph}
        return self._by_shape[shape](images)[: len(images)].clone()


@contextmanager
def _require_replayable() -> Iterator[None]:
    """Raise an error if the block waits for the GPU or draws random numbers on the CPU.

    These are the two ways in which Python code could get a value to branch on, which a replay would not follow.
    """
    before, states = torch.cuda.get_sync_debug_mode(), host_states()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if host_states() != states:
        raise RuntimeError("the work draws random numbers on the CPU")
