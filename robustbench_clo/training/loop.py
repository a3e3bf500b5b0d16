"""The training step that all kinds of run share, and the state that it changes."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import seed_of
from robustbench_clo.core.randomness import seeded
from robustbench_clo.models.modes import is_plain
from robustbench_clo.plugins.protocols import InParts
from robustbench_clo.runtime.cuda_graphs import CudaGraph
from robustbench_clo.runtime.devices import batch_size_for, exact_fp32
from robustbench_clo.runtime.engine import Engine, batches, within_memory
from robustbench_clo.runtime.workers import Workers, current_workers
from robustbench_clo.training import distributed, snapshots
from robustbench_clo.training.adversary import adversary_view
from robustbench_clo.training.augmenting import augmented
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.scoring import Outputs, hits_of, loss_of, sparsity
from robustbench_clo.training.settings import Settings
from robustbench_clo.training.small_maps import SmallMapsAsProducts

ADVERSARY_RATE = 1e-3
DIVERGED_LOSS = 1000
"""A run has diverged when its loss is this many times that of random guessing."""


class Diverged(CloBenchError):
    """The loss has exploded, or the weights or outputs are no longer finite."""


class Trainer:
    """Updates a model and its adversaries one step at a time, in the memory layout of the data's images."""

    def __init__(
        self,
        model: nn.Module,
        data: Labelled,
        settings: Settings,
        seed: int,
        device: torch.device,
        dtype: torch.dtype,
        adversaries: Sequence[nn.Module] = (),
    ) -> None:
        self._layout = torch.contiguous_format if data.images.is_contiguous() else torch.channels_last
        self.model = model.to(device, memory_format=self._layout)  # type: ignore[call-overload]
        self.data, self.settings, self._seed, self._device = data, settings, seed, device
        self._autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
        self._adversaries = nn.ModuleList(adversaries).to(device, memory_format=self._layout)  # type: ignore[call-overload]
        batch_size = batch_size_for(device, data.images[0, 0].numel())
        self._engine = Engine(model, device, batch_size, self._layout == torch.channels_last, dtype)
        in_parts = next((each for each in model.modules() if isinstance(each, InParts)), None)
        self._outputs: nn.Module = Outputs(model, in_parts)
        self._kernels = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
        decay = settings.weight_decay
        groups = [{"params": self._kernels, "weight_decay": decay}, {"params": others, "weight_decay": 0}]
        sgd = partial(torch.optim.SGD, momentum=settings.momentum, nesterov=settings.nesterov)
        optimizers: dict[str, Any] = {"sgd": sgd, "adam": torch.optim.AdamW, "adagrad": torch.optim.Adagrad}
        # A CPU's fused Adam is severalfold faster, but it silently misreads a weight that has gaps in memory.
        is_dense = all(
            each.is_contiguous() or each.is_contiguous(memory_format=self._layout) for each in model.parameters()
        )
        kernel = "fused" if settings.optimizer == "adam" and device.type == "cpu" and is_dense else "foreach"
        self._optimizer: torch.optim.Optimizer = optimizers[settings.optimizer](groups, **{kernel: True})
        self._adversary_adam = torch.optim.Adam([{"params": self._adversaries.parameters()}], ADVERSARY_RATE)
        self._learners = {"": (self.model, self._optimizer), "adversary-": (self._adversaries, self._adversary_adam)}
        self._workers = Workers()
        self._cuda_graph: CudaGraph[tuple[Tensor, int]] | None = None
        self.batch_size = settings.batch_size
        """The number of images in one forward pass. It is the whole batch, unless memory has run out."""
        if current_workers().size > 1:
            self._distribute(current_workers())
        elif device.type == "cuda" and is_plain(model):
            self._capture_graph()

    def _capture_graph(self) -> None:
        before, count = self.state(), self.batch_size
        images = to_unit(self.data.images[:count]).to(self._device, memory_format=self._layout)
        # If the step cannot be captured it runs without a graph, and any real error is raised then.
        with suppress(CloBenchError), self._running(training=True), seeded(0, self._device):
            labels = self.data.labels[:count].to(self._device)
            self._cuda_graph = CudaGraph(partial(self._backward, whole_batch=count), images, labels)
        if not self._cuda_graph:
            gc.collect()  # the failed pass holds memory, and ties the gradients to the capture's CUDA stream
        self.restore(before)

    def _distribute(self, workers: Workers) -> None:
        distributed.require_batch_for(workers, self.settings.batch_size)
        # Workers cannot retry a step when one runs out of memory, so each first finds out how many images fit.
        # The second trial step includes the optimiser's state, and `spare` stands in for DDP's gradient buffers.
        before, spare = self.state(), [torch.empty_like(parameter) for parameter in self.model.parameters()]
        with suppress(Diverged):
            for _ in range(2):
                self.step(0, torch.arange(-(-self.settings.batch_size // workers.size)))
        del spare
        self.restore(before)
        with self._running(training=True):
            self._outputs = distributed.synchronised(workers, self._outputs, self._device)
        self._workers = workers

    def step(self, step: int, rows: Tensor) -> tuple[float, float]:
        """Make one update on the first worker's rows, and return their loss and accuracy.

        All randomness is seeded by the step.
        """
        workers, rows = self._workers, self._workers.broadcast(rows.clone())
        with self._running(training=True), seeded(seed_of(self._seed, "step", step), self._device):
            images = self.data.images[rows].to(self._device)
            images = augmented(images, rows) if self.settings.augment else images
            own = distributed.own_share(workers)
            images, labels = images[own], self.data.labels[rows[own]]
            with nullcontext() if workers.leads else seeded(seed_of(self._seed, step, workers.rank), self._device):
                labels = labels.to(self._device)
                sums, classes = self._compute_gradients(self._attacked(to_unit(images), labels), labels, len(rows))
        smoothed, loss, accuracy = (workers.total(sums.cpu()) / len(rows)).tolist()
        if not smoothed < DIVERGED_LOSS * math.log(classes):
            raise Diverged(
                f"Training diverged at step {step}: the loss is {smoothed:.3g}. "
                f"Lower --learning-rate from {self.settings.learning_rate:g}, or try --optimizer adam."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = self.settings.rate(step)
        with self._running(training=True):
            self._optimizer.step()
        return loss, accuracy

    def _compute_gradients(self, images: Tensor, labels: Tensor, whole_batch: int) -> tuple[Tensor, int]:
        if self._cuda_graph:
            return self._cuda_graph(images, labels)
        backward = partial(self._backward, images, labels, whole_batch)
        return within_memory(backward, self) if self._workers.size == 1 else backward()

    def _backward(self, images: Tensor, labels: Tensor, whole_batch: int) -> tuple[Tensor, int]:
        """Compute the batch's gradients.

        Returns the sums of the smoothed loss, the plain loss and the correct predictions, and the number of classes.
        """
        self._optimizer.zero_grad()
        sums, pieces = torch.zeros(3, dtype=torch.float64, device=self._device), batches(len(images), self.batch_size)
        for piece in pieces:
            with distributed.accumulating(self._outputs, is_last=piece is pieces[-1]):
                with self._autocast(), SmallMapsAsProducts() if self._device.type == "cpu" else nullcontext():
                    parts, logits = self._outputs(images[piece])
                if not parts.requires_grad:
                    raise CloBenchError(
                        "No gradient reaches the network's weights. They are all frozen, or it votes behind another "
                        "defense, which you can add at evaluation."
                    )
                count, loss = len(logits), loss_of(parts, labels[piece], self.settings.label_smoothing)
                # The workers' gradients are averaged, and their shares may differ in size.
                (loss * (count * self._workers.size / whole_batch)).backward()
            sums[:2] += count * torch.stack([loss.detach(), loss_of(parts.detach(), labels[piece])])
            sums[2] += hits_of(logits, labels[piece]).sum()
        return sums, logits.shape[1]

    def _attacked(self, images: Tensor, labels: Tensor) -> Tensor:
        """Let each adversary edit the images in turn, and update the adversaries' own parameters."""
        images = images.contiguous(memory_format=self._layout)
        if not self._adversaries:
            return images

        def attack() -> Tensor:
            self._adversary_adam.zero_grad()
            attacked = images
            with adversary_view(self._engine) as view:
                for adversary in self._adversaries:
                    attacked = adversary(view, attacked, labels).detach().contiguous(memory_format=self._layout)
            return attacked

        distributed.adopt_statistics(self._workers, self.model)
        attacked = within_memory(attack, self._engine)
        distributed.average_gradients(self._workers, self._adversaries)
        self._adversary_adam.step()
        return attacked

    def score(self, data: Labelled) -> tuple[float, float]:
        with self._running(training=False):
            loss, accuracy = distributed.shared_score(self._workers, self.model, data, self._device)
        if not math.isfinite(loss):
            rate = self.settings.learning_rate
            raise Diverged(f"Training diverged: the model returns NaN. Lower --learning-rate from {rate:g}.")
        return loss, accuracy

    @torch.no_grad()
    def regularization_loss(self) -> float:
        squares = sum(float(kernel.square().sum()) for kernel in self._kernels)
        if not math.isfinite(squares):
            raise Diverged("Training diverged: some weights are not finite. Try --precision float32, or a lower rate.")
        return self.settings.weight_decay / 2 * squares

    def sparsity(self) -> dict[str, float]:
        with self._running(training=False):
            return sparsity(self.model, self.data, self._device)

    def state(self) -> dict[str, Tensor]:
        return snapshots.take(self._learners)

    def restore(self, state: dict[str, Tensor]) -> None:
        snapshots.restore(self._learners, state, self._layout)

    @contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        if self.model.training != training:
            self.model.train(training)
        with explained("Training failed", "If memory ran out, lower --batch-size or --size."), exact_fp32(self._device):
            yield
