"""Gives the attacker the logits and gradients that a model hides. The verifier never sees these changes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.hooks import hooked
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.runtime.engine import Engine, gives_gradients

ORDER_TRIALS = 32


class Log(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.float().clamp(min=torch.finfo(torch.float32).tiny).log()


class ReadAt(nn.Module):
    """Answers with an inner layer's logits, from before a softmax, a rounding or a detach.

    Where the model decides otherwise, as when a defense has a second look, its own output stands.
    """

    def __init__(self, model: nn.Module, layer: str, otherwise: nn.Module) -> None:
        super().__init__()
        self.model, self.layer, self.otherwise = model, layer, otherwise

    def forward(self, images: Tensor) -> Tensor:
        calls: list[Tensor] = []

        def read(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            calls.append(output)
            return output.detach().clone()  # what follows may work in place, or in numpy

        with self.model.get_submodule(self.layer).register_forward_hook(read):
            output = self.model(images)
        decided = output.argmax(1, keepdim=True).to(images.device)
        scores: Tensor = self.otherwise(output).to(images.device)
        for logits in calls:
            if logits.shape == scores.shape:
                scores = torch.where(logits.argmax(1, keepdim=True) == decided, logits, scores)
        return scores


class BPDA(nn.Module):
    """Runs the model as it is, but on the way back treats all before a layer as the identity (Athalye et al. 2018)."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__()
        self.model, self.layer = model, layer

    def forward(self, images: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self.model(images)

        def bridge(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            torch.set_grad_enabled(True)  # the model may have turned them off
            resized = F.interpolate(images, inputs[0].shape[2:], mode="bilinear")
            return inputs[0].detach() + (resized - resized.detach()), *inputs[1:]

        with self.model.get_submodule(self.layer).register_forward_pre_hook(bridge):
            return self.model(images.detach())


def read_inner_logits(
    engine: Engine, images: Tensor, otherwise: nn.Module, only_if_bent: bool = False
) -> nn.Module | None:
    """The model read at the first layer whose argmax is its decision, if there is one.

    With `only_if_bent`, an output that is as good as that layer's is left alone.
    """
    scores, layers = _layers(engine, images, lambda inputs, output: isinstance(output, Tensor) and output.ndim == 2)
    for name, logits in layers.items():
        if logits.shape == scores.shape:
            if only_if_bent and _proportional(logits.float().cpu(), scores.cpu()):
                return None
            if _decides(engine, name, images, scores.shape):
                return ReadAt(engine.module, name, otherwise)
    return None


def _proportional(logits: Tensor, scores: Tensor) -> bool:
    """Whether the margins between classes differ by one factor at most."""
    first, second = ((each - each.mean(1, keepdim=True)).flatten() for each in (logits, scores))
    return bool(F.cosine_similarity(first, second, 0) > 0.9999)


def with_bpda(engine: Engine, images: Tensor) -> nn.Module | None:
    """The model bridged to a layer that takes an RGB image and gives gradients, if there is one."""

    def takes_rgb(inputs: tuple[Any, ...], output: Any) -> bool:
        return bool(inputs) and isinstance(inputs[0], Tensor) and inputs[0].ndim == 4 and inputs[0].shape[1] == 3

    # Layers finish from the inside out. The outermost bridge skips the least.
    bridged = (BPDA(engine.module, name) for name in reversed(_layers(engine, images, takes_rgb)[1]))
    return next((module for module in bridged if gives_gradients(replace(engine, module=module), images)), None)


def _layers(
    engine: Engine, images: Tensor, suits: Callable[[tuple[Any, ...], Any], bool]
) -> tuple[Tensor, dict[str, Any]]:
    """The model's output, and that of each inner layer that suits, in the order in which they finish."""
    # A batch of slices may happen to have the shape of a batch of images.
    of_slices = {
        inner for layer in engine.module.modules() if isinstance(layer, Sliced) for inner in layer.network.modules()
    }
    names = {layer: name for name, layer in engine.module.named_modules() if name and layer not in of_slices}
    found = {}

    def watch(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if suits(inputs, output):
            found[names[layer]] = output.clone() if isinstance(output, Tensor) else output

    with hooked(names, after=watch), torch.no_grad():
        return engine.forward(images.clone()), found


def _decides(engine: Engine, name: str, images: Tensor, shape: torch.Size) -> bool:
    """Put near ties into the layer. Any later bias, vote or second opinion would overturn some of them."""
    generator = torch.Generator().manual_seed(0)
    orders: list[Tensor] = []

    def tie(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        # Near zero, where a sigmoid or a clamp still tells them apart.
        order = orders[-1][: len(output)]
        made_up = -torch.rand(output.shape, generator=generator).scatter(1, order[:, 1:2], 0)
        return (made_up.scatter(1, order[:, :1], 0.02) * float(output.detach().std())).to(output)

    with suppress(CloBenchError), torch.no_grad(), engine.module.get_submodule(name).register_forward_hook(tie):
        for _ in range(ORDER_TRIALS // len(images)):
            orders.append(torch.rand(shape, generator=generator).argsort(1))
            if (engine.forward(images.clone()).argmax(1).cpu() != orders[-1][:, 0]).any():
                return False
        return True
    return False
