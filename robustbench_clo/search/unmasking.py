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
from robustbench_clo.models.modes import is_readable
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.runtime.engine import Engine, gives_gradients

TIE_TRIALS = 32
"""An inner layer counts as the logits only if it decides the model's label in this many synthetic near ties."""

type LayerFilter = Callable[[tuple[Any, ...], Any], bool]
"""Selects a layer by its inputs and its output."""


class Log(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.float().clamp(min=torch.finfo(torch.float32).tiny).log()


class ReadAt(nn.Module):
    """Returns an inner layer's logits, from before a softmax, a rounding or a detach.

    If the model's label for an image differs from that layer's, as when a defense overrules the network, the model's
    own output is returned, passed through `otherwise`.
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
    """Runs the model as it is, but backpropagates as if all before a layer were the identity (Athalye et al. 2018)."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__()
        self.model, self.layer = model, layer

    def forward(self, images: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self.model(images)

        def straight_through(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            torch.set_grad_enabled(True)  # the model may have turned them off
            resized = F.interpolate(images, inputs[0].shape[2:], mode="bilinear")
            return inputs[0].detach() + (resized - resized.detach()), *inputs[1:]

        with self.model.get_submodule(self.layer).register_forward_pre_hook(straight_through):
            return self.model(images.detach())


def read_inner_logits(
    engine: Engine, images: Tensor, otherwise: nn.Module, only_if_nonlinear: bool = False
) -> ReadAt | None:
    """The model wrapped to return the first layer whose argmax decides its label, or None if there is none.

    With `only_if_nonlinear`, it is also None if the model's output is just that layer's, scaled or shifted.
    """
    scores, layers = _layer_outputs(engine, images, lambda inputs, output: is_readable(output) and output.ndim == 2)
    for name, logits in layers.items():
        if logits.shape == scores.shape:
            if only_if_nonlinear and _proportional(logits.float().cpu(), scores.cpu()):
                return None
            if _decides(engine, name, images, scores.shape):
                return ReadAt(engine.module, name, otherwise)
    return None


def _proportional(logits: Tensor, scores: Tensor) -> bool:
    """Whether the margins between classes are the same in both, up to one common factor."""
    first, second = ((each - each.mean(1, keepdim=True)).flatten() for each in (logits, scores))
    return bool(F.cosine_similarity(first, second, 0) > 0.9999)


def with_bpda(engine: Engine, images: Tensor) -> nn.Module | None:
    """The model with BPDA up to a layer that takes an RGB image and gives gradients, or None if there is none."""

    def takes_rgb(inputs: tuple[Any, ...], output: Any) -> bool:
        return bool(inputs) and is_readable(inputs[0]) and inputs[0].ndim == 4 and inputs[0].shape[1] == 3

    # Layers finish from the inside out. With the outermost one, BPDA approximates the fewest steps.
    candidates = (BPDA(engine.module, name) for name in reversed(_layer_outputs(engine, images, takes_rgb)[1]))
    return next((module for module in candidates if gives_gradients(replace(engine, module=module), images)), None)


def _layer_outputs(engine: Engine, images: Tensor, selects: LayerFilter) -> tuple[Tensor, dict[str, Any]]:
    """The model's output, and that of each selected inner layer, in the order in which the layers finish."""
    # Layers that run on slices are left out, since a batch of slices may have the shape of a batch of images.
    sliced = (layer for layer in engine.module.modules() if isinstance(layer, Sliced))
    of_slices = {inner for layer in sliced for inner in layer.network.modules()}
    names = {layer: name for name, layer in engine.module.named_modules() if name and layer not in of_slices}
    found = {}

    def watch(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if selects(inputs, output):
            found[names[layer]] = output.clone() if isinstance(output, Tensor) else output

    with hooked(names, after=watch), torch.no_grad():
        return engine.forward(images.clone()), found


def _decides(engine: Engine, name: str, images: Tensor, shape: torch.Size) -> bool:
    """Whether the layer alone decides the label. Its output is set to near ties, which a later bias would overturn."""
    generator = torch.Generator().manual_seed(0)
    orders: list[Tensor] = []

    def tie(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        # The two top logits lie near zero, where a sigmoid or a clamp still tells them apart.
        order = orders[-1][: len(output)]
        made_up = -torch.rand(output.shape, generator=generator).scatter(1, order[:, 1:2], 0)
        return (made_up.scatter(1, order[:, :1], 0.02) * float(output.detach().std())).to(output)

    with suppress(CloBenchError), torch.no_grad(), engine.module.get_submodule(name).register_forward_hook(tie):
        for _ in range(TIE_TRIALS // len(images)):
            orders.append(torch.rand(shape, generator=generator).argsort(1))
            if (engine.forward(images.clone()).argmax(1).cpu() != orders[-1][:, 0]).any():
                return False
        return True
    return False
