"""Runs a classifier in batches on a device, and refuses outputs that are not scores."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from robustbench_clo.core.edits import Edits
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.runtime.cuda_graphs import CudaGraphs
from robustbench_clo.runtime.devices import exact_fp32

CUDA_BATCH_SIZES = 8
"""cuDNN plans each layer anew for every batch size, which costs many passes. So batches are filled up to a few."""


class Batched(Protocol):
    batch_size: int


@dataclass(eq=False)
class Engine:
    module: nn.Module
    device: torch.device
    batch_size: int
    channels_last: bool = False
    dtype: torch.dtype = torch.float32
    compiled: Callable[[Tensor], Tensor] | None = None
    cuda_graphs: CudaGraphs | None = None
    margin_error: float = 0.0
    """How far a margin may lie from the original model's."""
    eot_samples: int = 1
    """How many runs of a random model make one pass."""
    gradients: bool = True
    labels_only: bool = False
    """True if its scores say nothing but the label."""
    fills: bool = True
    """False for a random model, whose noise would depend on the filling."""

    def __post_init__(self) -> None:
        # glibc returns freed activations to the system and faults them in again on each pass, which costs up to
        # a third of the time. Once it has freed one block of just under 32 MB, it keeps such blocks.
        torch.empty(31 * 2**20, dtype=torch.uint8)

    def forward(self, images: Tensor) -> Tensor:
        """One batch of logits, on the device and differentiable."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        run = self.module if images.requires_grad else self._without_gradients
        fix = "" if self.device.type == "cpu" else "If it runs only on a CPU, give --device cpu."
        with (
            explained(f"The model failed on images of shape {tuple(images.shape)}", fix),
            torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32),
            exact_fp32(self.device),
        ):
            logits = run(images.to(self.device).contiguous(memory_format=layout))
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < 2:
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise CloBenchError(f"The model returned {found}. It must return logits [images, classes], classes ≥ 2.")
        return logits.float()

    def _without_gradients(self, images: Tensor) -> Tensor:
        # Compiling a second graph for single images costs more than it saves.
        run = self.module if self.compiled is None or len(images) == 1 else self.compiled
        return self.cuda_graphs.run(run, images, self._filled(len(images))) if self.cuda_graphs else run(images)

    def averaged(self, images: Tensor) -> Tensor:
        """As `forward`, with a random model's noise averaged down."""
        if self.eot_samples == 1:
            return self.forward(images)
        return torch.stack([self.forward(images.clone()) for _ in range(self.eot_samples)]).mean(0)

    @torch.no_grad()
    def logits(self, images: Tensor, rows: Tensor | None = None, edits: Edits | None = None) -> Tensor:
        """Logits on the CPU for `images[rows]` under canonical edits. Only one batch is painted at a time."""
        rows = torch.arange(len(images)) if rows is None else rows
        edits = Edits.empty(len(rows)) if edits is None else edits

        def run() -> list[Tensor]:
            parts = self.filled_batches(len(rows))
            return [self.averaged(edits[part].paint(images, rows[part]))[:count] for part, count in parts]

        return torch.cat(within_memory(run, self)).cpu()

    @torch.enable_grad()
    def gradients_of(self, images: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """One batch's logits, and the gradients of their loss, on the CPU. Draws go one by one, to bound memory."""
        leaf = images.detach().requires_grad_()
        logits, gradients = [], torch.zeros_like(leaf)
        for _ in range(self.eot_samples):
            logits.append(self.forward(leaf.clone()).cpu())
            with explained("The model's gradients cannot be computed"):
                gradients += torch.autograd.grad(loss(logits[-1]).sum(), leaf)[0].nan_to_num(0, 0, 0)
        return torch.stack(logits).detach().mean(0), gradients.cpu() / self.eot_samples

    def batches(self, count: int) -> list[slice]:
        return batches(count, self.batch_size)

    def filled_batches(self, count: int) -> Iterator[tuple[slice | Tensor, int]]:
        """Each batch's entries, of which the last may repeat, and how many of them are distinct."""
        for part in self.batches(count):
            spare = self._filled(length := part.stop - part.start) - length
            yield torch.arange(part.start, part.stop + spare).clamp(max=part.stop - 1) if spare else part, length

    def _filled(self, count: int) -> int:
        step = -(-self.batch_size // CUDA_BATCH_SIZES) if self.fills and self.device.type == "cuda" else 1
        return max(count, min(self.batch_size, count + -count % step))


def batches(count: int, most: int) -> list[slice]:
    """Near-equal ones, since a small last one runs slowly."""
    parts = -(-count // most)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def within_memory[T](work: Callable[[], T], *engines: Batched) -> T:
    """Whenever the device's memory runs out, the engines' batches are halved for good, and the work starts again."""
    while True:
        try:
            return work()
        except Exception as error:
            if not _out_of_memory(error) or all(engine.batch_size == 1 for engine in engines):
                raise
        # Outside the handler, whose traceback holds the failed pass's tensors.
        for engine in {id(each): each for each in engines}.values():
            engine.batch_size = max(1, engine.batch_size // 2)
            if isinstance(engine, Engine) and engine.cuda_graphs:
                engine.cuda_graphs = CudaGraphs()  # the old ones hold the memory of the larger batches


def _out_of_memory(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, torch.OutOfMemoryError) or _out_of_memory(error.__cause__))


def gives_gradients(engine: Engine, images: Tensor) -> bool:
    with suppress(CloBenchError):
        return bool(engine.gradients_of(images, lambda logits: logits.var(1))[1].any())
    return False
