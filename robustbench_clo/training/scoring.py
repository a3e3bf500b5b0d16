"""A network's loss, accuracy and sparsity."""

from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.hooks import hooked, run_until
from robustbench_clo.models.defended import core_of
from robustbench_clo.plugins.protocols import InParts
from robustbench_clo.runtime.devices import batch_size_for, exact_fp32
from robustbench_clo.runtime.engine import within_memory
from robustbench_clo.training.data import Labelled

ACTIVATIONS = ("ReLU", "ReLU6", "LeakyReLU", "ELU", "GELU", "GELUTanh", "SiLU", "Hardswish", "Mish")
SPARSITY_IMAGES = 64


class Outputs(nn.Module):
    """Gives the logits [images, parts, classes] that the loss is taken on, and the scores [images, classes].

    If `layer` is `InParts`, it classifies several parts of each image, such as slices. Otherwise there is one part.
    """

    def __init__(self, model: nn.Module, layer: Any) -> None:
        super().__init__()
        self.model, self.layer = model, layer if isinstance(layer, InParts) else None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model, layer = self.model, cast(Any, self.layer)
        if layer is None:
            logits = model(images).float()
            return logits[:, None], logits
        inputs = images if layer is core_of(model) else run_until(layer, partial(model, images), "input")
        parts = layer.parts(inputs).float()
        return parts, layer.join(parts.detach())


def score(model: nn.Module, data: Labelled, device: torch.device) -> tuple[float, float]:
    """Return the loss and accuracy of a model in eval mode."""
    loss, hits = loss_and_hits(model, data, device)
    return loss, int(hits.sum()) / len(data)


@torch.no_grad()
def loss_and_hits(model: nn.Module, data: Labelled, device: torch.device) -> tuple[float, Tensor]:
    """Return the loss, and whether each image is classified correctly. It runs in fp32, as it will in `evaluate`."""
    outputs = Outputs(model, core_of(model))
    batched = SimpleNamespace(batch_size=batch_size_for(device, data.images[0, 0].numel()))

    def run() -> tuple[float, Tensor]:
        loss, hits, size = 0.0, [], batched.batch_size
        for images, labels in zip(data.images.split(size), data.labels.to(device).split(size), strict=True):
            parts, logits = outputs(to_unit(images.to(device)))
            loss += len(labels) * loss_of(parts, labels).item()
            hits.append(hits_of(logits, labels))
        return loss / len(data), torch.cat(hits).cpu()

    with exact_fp32(device):
        return within_memory(run, batched)


def sparsity(model: nn.Module, data: Labelled, device: torch.device) -> dict[str, float]:
    """Return the share of each activation layer's outputs that are not positive, on a fixed sample of the images."""
    shares: dict[str, list[float]] = {}

    activations = (item for item in model.named_modules() if type(item[1]).__name__ in ACTIVATIONS)
    names = {layer: name.rpartition("network.")[2] for name, layer in activations}

    def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        shares.setdefault(names[layer], []).append(float((output <= 0).float().mean()))

    rows = torch.arange(0, len(data), -(-len(data) // SPARSITY_IMAGES))
    with hooked(names, after=watch):
        score(model, data[rows], device)
    return {name: round(sum(values) / len(values), 4) for name, values in shares.items()}


def loss_of(parts: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the mean cross-entropy over all parts of all images."""
    return F.cross_entropy(parts.flatten(0, 1), labels.repeat_interleave(parts.shape[1]), label_smoothing=smoothing)


def hits_of(logits: Tensor, labels: Tensor) -> Tensor:
    """Tell which predictions are correct."""
    return logits.argmax(1) == labels
