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
"""Batches on a GPU are padded to one of this many sizes, since cuDNN is slow to plan each layer for a new size."""


class Batched(Protocol):
    batch_size: int


@dataclass(eq=False)
class Engine:
    """A classifier together with the settings that it runs under: device, batch size, precision and speed-ups."""

    module: nn.Module
    device: torch.device
    batch_size: int
    channels_last: bool = False
    dtype: torch.dtype = torch.float32
    compiled: Callable[[Tensor], Tensor] | None = None
    cuda_graphs: CudaGraphs | None = None
    margin_error: float = 0.0
    """How far the speed-ups may move a margin from that of the original model."""
    eot_samples: int = 1
    """How many runs of a random model are averaged to make one pass (expectation over transformation)."""
    gradients: bool = True
    labels_only: bool = False
    """Whether the model's scores reveal nothing but the predicted label."""
    pads: bool = True
    """Whether batches may be padded. A random model's may not, since its noise would depend on the padding."""

    def __post_init__(self) -> None:
        # glibc returns freed activations to the system and faults them in again on each pass, which costs up to
        # a third of the time. Once it has freed one block of just under 32 MB, it keeps such blocks.
        torch.empty(31 * 2**20, dtype=torch.uint8)

    def forward(self, images: Tensor) -> Tensor:
        """Run one batch, and return differentiable logits on the device."""
        return self._run(self.module if images.requires_grad else self._without_gradients, images)

    def eager(self, images: Tensor) -> Tensor:
        """As `forward`, but always through the module's own Python code."""
        return self._run(self.module, images)

    def _run(self, run: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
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
        return self.cuda_graphs.run(run, images, self._padded(len(images))) if self.cuda_graphs else run(images)

    def averaged(self, images: Tensor) -> Tensor:
        """Run one batch as `forward` does, and average the logits over the EOT samples."""
        if self.eot_samples == 1:
            return self.forward(images)
        return torch.stack([self.forward(images.clone()) for _ in range(self.eot_samples)]).mean(0)

    @torch.no_grad()
    def logits(self, images: Tensor, rows: Tensor | None = None, edits: Edits | None = None) -> Tensor:
        """Return the logits of `images[rows]` under canonical edits, on the rows' device or else on the CPU."""
        rows = torch.arange(len(images)) if rows is None else rows
        edits = Edits.empty(len(rows)) if edits is None else edits

        def run() -> list[Tensor]:
            parts = self.padded_batches(len(rows))
            return [self.averaged(edits[part].paint(images, rows[part]))[:count] for part, count in parts]

        return torch.cat(within_memory(run, self)).to(rows.device)

    @torch.enable_grad()
    def gradients_of(self, images: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Return one batch's logits and the gradients of their loss, on the device and averaged over EOT samples."""
        leaf = images.detach().requires_grad_()
        logits, gradients = [], torch.zeros_like(leaf)
        for _ in range(self.eot_samples):  # one at a time, to bound memory
            logits.append(self.forward(leaf.clone()))
            with explained("The model's gradients cannot be computed"):
                gradients += torch.autograd.grad(loss(logits[-1]).sum(), leaf)[0].nan_to_num(0, 0, 0)
        return torch.stack(logits).detach().mean(0), gradients / self.eot_samples

    def batches(self, count: int) -> list[slice]:
        return batches(count, self.batch_size)

    def padded_batches(self, count: int) -> Iterator[tuple[slice | Tensor, int]]:
        """Yield each batch's indices, padded by repeating the last one, and their number without the padding."""
        for part in self.batches(count):
            padding = self._padded(length := part.stop - part.start) - length
            yield torch.arange(part.start, part.stop + padding).clamp(max=part.stop - 1) if padding else part, length

    def _padded(self, count: int) -> int:
        step = -(-self.batch_size // CUDA_BATCH_SIZES) if self.pads and self.device.type == "cuda" else 1
        return max(count, min(self.batch_size, count + -count % step))


def batches(count: int, most: int) -> list[slice]:
    """Split `count` items into near-equal batches of at most `most`, since a small last batch runs slowly."""
    parts = -(-count // most)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def within_memory[T](work: Callable[[], T], *engines: Batched) -> T:
    """Run `work`. Whenever the device's memory runs out, halve the engines' batch sizes and start it again."""
    while True:
        try:
            return work()
        except Exception as error:
            if not _out_of_memory(error) or all(engine.batch_size == 1 for engine in engines):
                raise
        # This runs after the handler, whose traceback holds the failed pass's tensors.
        for engine in {id(each): each for each in engines}.values():
            engine.batch_size = max(1, engine.batch_size // 2)
            if isinstance(engine, Engine) and engine.cuda_graphs:
                engine.cuda_graphs = CudaGraphs()  # the old ones hold the memory of the larger batches


def _out_of_memory(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, torch.OutOfMemoryError) or _out_of_memory(error.__cause__))


def gives_gradients(engine: Engine, images: Tensor) -> bool:
    """Tell whether the model has any non-zero gradient on these images."""
    with suppress(CloBenchError):
        return any(engine.gradients_of(image, lambda logits: logits.var(1))[1].any() for image in images.split(1))
    return False
