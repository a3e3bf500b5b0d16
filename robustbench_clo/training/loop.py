"""The one training step that every variant shares, and the state that it changes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_clo.edits import to_unit
from robustbench_clo.engine import Engine, batch_size_for, exact_cuda
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.files import seed_of
from robustbench_clo.models.defended import core_of
from robustbench_clo.models.modes import input_of
from robustbench_clo.protocols import InParts
from robustbench_clo.randomness import seeded
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.settings import Settings
from robustbench_clo.training.sparring import sparring_with

ACTIVATIONS = ("ReLU", "ReLU6", "LeakyReLU", "ELU", "GELU", "GELUTanh", "SiLU", "Hardswish", "Mish")
SPARSITY_IMAGES = 64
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
        self._in_parts = next((layer for layer in model.modules() if isinstance(layer, InParts)), None)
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

    def step(self, step: int, rows: Tensor) -> tuple[float, float]:
        """One update on these images; its loss and accuracy. All that is random follows from the step's number."""
        settings, labels = self.settings, self.data.labels[rows].to(self._device)
        with self._running(training=True), seeded(seed_of(self._seed, "step", step), self._device):
            images = self.data.images[rows].to(self._device)
            images = self._attacked(to_unit(_augmented(images, rows) if settings.augment else images), labels)
            with self._autocast():
                parts, logits = _outputs(self.model, self._in_parts, images)
            if not parts.requires_grad:
                raise CloBenchError(
                    "No gradient reaches the network's weights. They are all frozen, or it votes behind another "
                    "defense, which you can add at evaluation."
                )
            loss = _loss(parts, labels, settings.label_smoothing)
            if not loss.item() < RUNAWAY * math.log(logits.shape[1]):
                raise Diverged(
                    f"Training diverged at step {step}: the loss is {loss.item():.3g}. "
                    f"Lower --learning-rate from {settings.learning_rate:g}, or try --optimizer adam."
                )
            self._optimizer.zero_grad()
            loss.backward()
        for group in self._optimizer.param_groups:
            group["lr"] = settings.rate(step)
        self._optimizer.step()
        return _loss(parts.detach(), labels).item(), _hits(logits, labels) / len(labels)

    def _attacked(self, images: Tensor, labels: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self._layout)
        if not self._adversaries:
            return images
        self._adversaries_optimizer.zero_grad()
        with sparring_with(self._engine) as sparring:
            for adversary in self._adversaries:
                images = adversary(sparring, images, labels).detach().contiguous(memory_format=self._layout)
        self._adversaries_optimizer.step()
        return images

    def score(self, data: Labelled) -> tuple[float, float]:
        with self._running(training=False):
            loss, accuracy = score(self.model, data, self._device)
        if not math.isfinite(loss):
            raise Diverged(
                f"Training diverged: the model returns NaN. Lower --learning-rate from {self.settings.learning_rate:g}."
            )
        return loss, accuracy

    @torch.no_grad()
    def regularization_loss(self) -> float:
        return self.settings.weight_decay / 2 * sum(float(kernel.square().sum()) for kernel in self._kernels)

    def sparsity(self) -> dict[str, float]:
        """Of each activation layer, on fixed training images."""
        shares: dict[str, list[float]] = {}

        def watch(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
            shares.setdefault(name, []).append(float((output <= 0).float().mean()))

        rows = torch.arange(0, len(self.data), -(-len(self.data) // SPARSITY_IMAGES))
        with ExitStack() as hooks:
            for name, layer in self.model.named_modules():
                if type(layer).__name__ in ACTIVATIONS:
                    hooks.enter_context(layer.register_forward_hook(partial(watch, name.rpartition("network.")[2])))
            self.score(Labelled(self.data.images[rows], self.data.labels[rows]))
        return {name: round(sum(values) / len(values), 4) for name, values in shares.items()}

    def state(self) -> dict[str, Tensor]:
        """A copy of the weights and the optimisers' state, as plain named tensors."""
        state: dict[str, Tensor] = {}
        for prefix, module, optimizer in self._learners:
            state |= {f"{prefix}model/{name}": tensor for name, tensor in module.state_dict().items()}
            for index, values in optimizer.state_dict()["state"].items():
                state |= {f"{prefix}{index}/{name}": tensor for name, tensor in values.items() if tensor is not None}
        return {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            owner, _, name = key.partition("/")
            layout = self._layout if tensor.ndim == 4 else torch.contiguous_format
            parts[owner][name] = tensor.clone(memory_format=layout)
        for prefix, module, optimizer in self._learners:
            module.load_state_dict(parts[f"{prefix}model"])
            groups = optimizer.state_dict()["param_groups"]
            indices = [index for group in groups for index in group["params"] if f"{prefix}{index}" in parts]
            optimizer.load_state_dict(
                {"state": {index: parts[f"{prefix}{index}"] for index in indices}, "param_groups": groups}
            )

    @property
    def _learners(self) -> list[tuple[str, nn.Module, torch.optim.Optimizer]]:
        return [("", self.model, self._optimizer), ("adversary-", self._adversaries, self._adversaries_optimizer)]

    @contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        if self.model.training != training:
            self.model.train(training)
        with explained("Training failed", "If memory ran out, lower --batch-size or --size."), exact_cuda(self._device):
            yield


@torch.no_grad()
def score(model: nn.Module, data: Labelled, device: torch.device) -> tuple[float, float]:
    """Loss and accuracy of a model in eval mode, in fp32, as `evaluate` will run it."""
    loss, hits, size = 0.0, 0, batch_size_for(device, data.images[0, 0].numel())
    core = core_of(model)
    with exact_cuda(device):
        for images, labels in zip(data.images.split(size), data.labels.to(device).split(size), strict=True):
            parts, logits = _outputs(model, core if isinstance(core, InParts) else None, to_unit(images.to(device)))
            loss, hits = loss + len(labels) * _loss(parts, labels).item(), hits + _hits(logits, labels)
    return loss / len(data), hits / len(data)


def _outputs(model: nn.Module, layer: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Logits [images, parts, classes] for the loss, and the scores. They are those of `layer`, if it is `InParts`."""
    if layer is None:
        logits = model(images).float()
        return logits[:, None], logits
    parts = layer.parts(images if layer is core_of(model) else input_of(layer, model, images)).float()
    return parts, layer.join(parts.detach())


def _loss(parts: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(parts.flatten(0, 1), labels.repeat_interleave(parts.shape[1]), label_smoothing=smoothing)


def _hits(logits: Tensor, labels: Tensor) -> int:
    return int((logits.argmax(1) == labels).sum())


def _augmented(images: Tensor, rows: Tensor) -> Tensor:
    """Mirror half the images, and shift each by up to a sixteenth of its side, reflecting at the edges."""
    count, _, height, width = images.shape
    # Draws go to images by their rank, so that the order within a batch changes nothing.
    draws = torch.rand(count, 3)[rows.argsort(stable=True).argsort()].to(images.device)

    def shifted(side: int, draw: Tensor) -> Tensor:
        most = max(1, side // 16)
        places = torch.arange(side, device=images.device) + (draw * (2 * most + 1)).long() - most
        return side - 1 - (side - 1 - places.abs()).abs()

    y, x = shifted(height, draws[:, :1]), shifted(width, draws[:, 1:2])
    x = torch.where(draws[:, 2:] < 0.5, x.flip(1), x)
    everyone = torch.arange(count, device=images.device)
    return images.permute(0, 2, 3, 1)[everyone[:, None, None], y[:, :, None], x[:, None]].permute(0, 3, 1, 2)
