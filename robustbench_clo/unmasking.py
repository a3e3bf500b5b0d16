"""Gives the attacker the logits and gradients that a model hides. The referee never sees these changes."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_clo.engine import Engine

ORDER_TRIALS = 32


class Log(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.float().clamp(min=torch.finfo(torch.float32).tiny).log()


class ReadAt(nn.Module):
    """Answers with an inner layer's logits, from before a softmax, a rounding or a detach."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__()
        self.model, self.layer = model, layer

    def forward(self, images: Tensor) -> Tensor:
        logits: list[Tensor] = []

        def read(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            logits.append(output)
            return output.detach().clone()  # what follows may work in place, or in numpy

        with self.model.get_submodule(self.layer).register_forward_hook(read):
            output = self.model(images)
        return logits[0] if logits else output


class BridgeTo(nn.Module):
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


def read_inner_logits(engine: Engine, images: Tensor) -> nn.Module | None:
    """The model cut off at the first layer whose argmax is the model's decision, if there is one."""
    scores = engine.logits(images)
    layers = _layers(engine, images, lambda inputs, output: isinstance(output, Tensor) and output.shape == scores.shape)
    return next((ReadAt(engine.module, name) for name in layers if _decides(engine, name, images)), None)


def bridge_gradients(engine: Engine, images: Tensor) -> nn.Module | None:
    """The model bridged to a layer that takes an RGB image and gives gradients, if there is one."""

    def takes_rgb(inputs: tuple[Any, ...], output: Any) -> bool:
        return bool(inputs) and isinstance(inputs[0], Tensor) and inputs[0].ndim == 4 and inputs[0].shape[1] == 3

    # Layers finish from the inside out. The outermost bridge skips the least.
    bridged = (BridgeTo(engine.module, name) for name in reversed(_layers(engine, images, takes_rgb)))
    return next((module for module in bridged if gives_gradients(replace(engine, module=module), images)), None)


@torch.enable_grad()
def gives_gradients(engine: Engine, images: Tensor) -> bool:
    with suppress(Exception):
        leaf = images.clone().requires_grad_()
        gradient = torch.autograd.grad(engine.forward(leaf.clone()).var(1).sum(), leaf)[0]
        return bool(gradient.nan_to_num(0, 0, 0).any())
    return False


def _layers(engine: Engine, images: Tensor, suits: Callable[[tuple[Any, ...], Any], bool]) -> list[str]:
    """The inner layers that run once and suit, in the order in which they finish."""
    names = {layer: name for name, layer in engine.module.named_modules() if name}
    calls: Counter[nn.Module] = Counter()
    found = []

    def watch(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls[layer] += 1
        if suits(inputs, output):
            found.append(layer)

    with ExitStack() as hooks, torch.no_grad():
        for layer in names:
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(watch))
        engine.forward(images.clone())
    return [names[layer] for layer in found if calls[layer] == 1]


def _decides(engine: Engine, name: str, images: Tensor) -> bool:
    """Put near ties into the layer. Any later bias, vote or second opinion would overturn some of them."""
    generator = torch.Generator().manual_seed(0)
    winners = []

    def tie(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        order = torch.rand(output.shape, generator=generator).argsort(1)
        winners.append(order[:, :1])
        made_up = torch.rand(output.shape, generator=generator).scatter(1, order[:, 1:2], 1.5)
        return (made_up.scatter(1, order[:, :1], 1.52) * float(output.std())).to(output)

    with suppress(Exception), engine.module.get_submodule(name).register_forward_hook(tie):
        scores = engine.logits(images, torch.arange(ORDER_TRIALS) % len(images))
        return bool((scores.argmax(1, keepdim=True) == torch.cat(winners)).all())
    return False
