"""The one training step that every variant shares, and the state that it changes."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robustbench_clo.edits import to_unit
from robustbench_clo.engine import Engine, batch_size_for, batches, exact_fp32, within_memory
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.files import seed_of
from robustbench_clo.graphs import Recording
from robustbench_clo.models.modes import is_plain
from robustbench_clo.protocols import InParts
from robustbench_clo.randomness import seeded
from robustbench_clo.team import Team, current_team
from robustbench_clo.training import snapshots
from robustbench_clo.training.augmenting import augmented
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.scoring import Outputs, hits_of, loss_of, score, sparsity
from robustbench_clo.training.settings import Settings
from robustbench_clo.training.sparring import sparring_with

ADVERSARY_RATE = 1e-3
RUNAWAY = 1000
"""Times the loss of guessing."""


class Diverged(CloBenchError):
    pass


class Trainer:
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
        """It runs in the memory layout of the data's images."""
        self._layout = torch.contiguous_format if data.images.is_contiguous() else torch.channels_last
        self.model = model.to(device, memory_format=self._layout)  # type: ignore[call-overload]
        self.data, self.settings, self._seed, self._device = data, settings, seed, device
        self._autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
        self._adversaries = nn.ModuleList(adversaries).to(device, memory_format=self._layout)  # type: ignore[call-overload]
        batch_size = batch_size_for(device, data.images[0, 0].numel())
        self._engine = Engine(model, device, batch_size, self._layout == torch.channels_last, dtype)
        self._outputs: nn.Module = Outputs(
            model, next((each for each in model.modules() if isinstance(each, InParts)), None)
        )
        self._kernels = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
        groups = [
            {"params": self._kernels, "weight_decay": settings.weight_decay},
            {"params": others, "weight_decay": 0},
        ]
        self._optimizer: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(
                groups, momentum=settings.momentum, nesterov=settings.nesterov, foreach=True
            )
        else:
            self._optimizer = {"adam": torch.optim.AdamW, "adagrad": torch.optim.Adagrad}[settings.optimizer](
                groups, foreach=True
            )
        self._adversaries_optimizer = torch.optim.Adam([{"params": self._adversaries.parameters()}], ADVERSARY_RATE)
        self._learners = {
            "": (self.model, self._optimizer),
            "adversary-": (self._adversaries, self._adversaries_optimizer),
        }
        self._team = Team()
        self._recording: Recording[tuple[Tensor, int]] | None = None
        self.batch_size = settings.batch_size
        """Of the pieces in which a step runs. There is one, unless memory has run out."""
        if current_team().size > 1:
            self._join(current_team())
        elif device.type == "cuda" and is_plain(model):
            self._record()

    def _record(self) -> None:
        before, count = self.state(), self.batch_size
        images = to_unit(self.data.images[:count]).to(self._device, memory_format=self._layout)
        # A step that cannot be recorded runs as it is, and then shows any fault of its own.
        with suppress(CloBenchError), self._running(training=True), seeded(0, self._device):
            labels = self.data.labels[:count].to(self._device)
            self._recording = Recording(partial(self._backward, whole_batch=count), images, labels)
        if not self._recording:
            gc.collect()  # the failed pass holds memory, and ties the gradients to the recording's stream
        self.restore(before)

    def _join(self, team: Team) -> None:
        if self.settings.batch_size < 2 * team.size:
            raise CloBenchError(
                f"A batch of {self.settings.batch_size} is too small for {team.size} workers. "
                "Each needs two images: raise --batch-size, or start fewer."
            )
        # Workers cannot repeat half a step together, so each finds out now how many images fit.
        # The second step has the optimiser's state, and the spare memory stands for the gradients in transit.
        before, spare = self.state(), [torch.empty_like(parameter) for parameter in self.model.parameters()]
        with suppress(Diverged):
            for _ in range(2):
                self.step(0, torch.arange(-(-self.settings.batch_size // team.size)))
        del spare
        self.restore(before)
        # Some networks skip layers, so DDP must look for unused parameters. It complains if it finds none.
        self._outputs.register_parameter("unused", nn.Parameter(torch.zeros(1, device=self._device)))
        group = team.group_for(self._device)
        with self._running(training=True):
            self._outputs = DistributedDataParallel(self._outputs, process_group=group, find_unused_parameters=True)
        self._team = team

    def step(self, step: int, rows: Tensor) -> tuple[float, float]:
        """One update on the leader's rows; their loss and accuracy. All that is random follows from the step."""
        team, rows = self._team, self._team.leaders(rows.clone())
        with self._running(training=True), seeded(seed_of(self._seed, "step", step), self._device):
            images = self.data.images[rows].to(self._device)
            images = augmented(images, rows) if self.settings.augment else images
            images, labels = images[team.rank :: team.size], self.data.labels[rows[team.rank :: team.size]]
            with nullcontext() if team.leads else seeded(seed_of(self._seed, step, team.rank), self._device):
                labels = labels.to(self._device)
                sums, classes = self._learn(self._attacked(to_unit(images), labels), labels, len(rows))
        smoothed, loss, accuracy = (team.total(sums.cpu()) / len(rows)).tolist()
        if not smoothed < RUNAWAY * math.log(classes):
            raise Diverged(
                f"Training diverged at step {step}: the loss is {smoothed:.3g}. "
                f"Lower --learning-rate from {self.settings.learning_rate:g}, or try --optimizer adam."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = self.settings.rate(step)
        with self._running(training=True):
            self._optimizer.step()
        return loss, accuracy

    def _learn(self, images: Tensor, labels: Tensor, whole_batch: int) -> tuple[Tensor, int]:
        if self._recording:
            return self._recording(images, labels)
        backward = partial(self._backward, images, labels, whole_batch)
        return within_memory(backward, self) if self._team.size == 1 else backward()

    def _backward(self, images: Tensor, labels: Tensor, whole_batch: int) -> tuple[Tensor, int]:
        """Leaves the batch's gradients. Returns sums of smoothed loss, loss and hits, and the number of classes."""
        self._optimizer.zero_grad()
        sums, pieces = torch.zeros(3, dtype=torch.float64, device=self._device), batches(len(images), self.batch_size)
        for piece in pieces:
            waits = self._team.size > 1 and piece is not pieces[-1]
            with cast(Any, self._outputs).no_sync() if waits else nullcontext():
                with self._autocast():
                    parts, logits = self._outputs(images[piece])
                if not parts.requires_grad:
                    raise CloBenchError(
                        "No gradient reaches the network's weights. They are all frozen, or it votes behind another "
                        "defense, which you can add at evaluation."
                    )
                count, loss = len(logits), loss_of(parts, labels[piece], self.settings.label_smoothing)
                # The workers' gradients are averaged, and their shares may differ in size.
                (loss * (count * self._team.size / whole_batch)).backward()
            sums[:2] += count * torch.stack([loss.detach(), loss_of(parts.detach(), labels[piece])])
            sums[2] += hits_of(logits, labels[piece])
        return sums, logits.shape[1]

    def _attacked(self, images: Tensor, labels: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self._layout)
        if not self._adversaries:
            return images

        def attack() -> Tensor:
            self._adversaries_optimizer.zero_grad()
            attacked = images
            with sparring_with(self._engine) as sparring:
                for adversary in self._adversaries:
                    attacked = adversary(sparring, attacked, labels).detach().contiguous(memory_format=self._layout)
            return attacked

        self._adopt_statistics()
        attacked = within_memory(attack, self._engine)
        for parameter in self._adversaries.parameters() if self._team.size > 1 else ():
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = own.copy_(self._team.total(own.contiguous()) / self._team.size)
        self._adversaries_optimizer.step()
        return attacked

    def _adopt_statistics(self) -> None:
        """Batch norm's are those of the leader, which are also the ones that are stored."""
        for buffer in self.model.buffers() if self._team.size > 1 else ():
            buffer.copy_(self._team.leaders(buffer.contiguous()))

    def score(self, data: Labelled) -> tuple[float, float]:
        """Each worker scores a share of the images, and all get the same figures."""
        team, sums = self._team, torch.zeros(2, dtype=torch.float64)
        self._adopt_statistics()
        if own := Labelled(data.images[team.rank :: team.size], data.labels[team.rank :: team.size]):
            with self._running(training=False):
                sums += len(own) * torch.tensor(score(self.model, own, self._device), dtype=sums.dtype)
        loss, accuracy = float(team.total(sums)[0]) / len(data), round(float(sums[1])) / len(data)
        if not math.isfinite(loss):
            raise Diverged(
                f"Training diverged: the model returns NaN. Lower --learning-rate from {self.settings.learning_rate:g}."
            )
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
