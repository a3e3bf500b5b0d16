"""Chooses the speed-ups with which attacks run the model. Each is kept only if the margins stay nearly the same.

Only the choice to compile depends on timings, so that a command gives the same records however busy the machine is.
"""

import copy
import logging
import math
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.weak import WeakIdKeyDictionary

from robustbench_clo.core.edits import CORNERS, Edits
from robustbench_clo.core.hooks import hooked
from robustbench_clo.core.logits import margin
from robustbench_clo.core.randomness import seeded
from robustbench_clo.models.defense_hooks import branches
from robustbench_clo.runtime.cuda_graphs import CudaGraphs
from robustbench_clo.runtime.devices import has_bfloat16
from robustbench_clo.runtime.engine import Engine, gives_gradients

MAX_ERROR = 0.25
"""The noise allowed in reduced precision, as a fraction of the typical effect of the budget's pixels on a margin."""
EDITS_AN_IMAGE, FEWEST_EDITS = 4, 12
"""Reduced precision is judged on one batch of random edits, or on this many if a batch is smaller."""
COMPILE_AFTER_SECONDS, MIN_GAIN = 1800, 1.1
"""Compiling takes up to a minute, which only long runs on a GPU earn back."""

log = logging.getLogger(__name__)


class Plan(BaseModel, frozen=True):
    """The speed-ups that were chosen for a model."""

    batch_size: int
    fold: bool = False
    """Whether batch norms are folded into the convolutions before them."""
    channels_last: bool = False
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    cast: bool = False
    """Whether weights are cast to the precision once, instead of by autocast in every pass."""
    compile: bool = False
    graphs: bool = False
    margin_error: float = 0.0
    """How far a margin may lie from the original model's."""

    def runs_on(self, device: torch.device) -> bool:
        """Whether the device has the plan's precision. A run may be resumed on another processor."""
        return self.precision in ("float32", _native_precision(device))

    def __str__(self) -> str:
        steps = {"folded batch norm": self.fold, "channels last": self.channels_last, "compiled": self.compile}
        steps |= {"CUDA graphs": self.graphs}
        return ", ".join([self.precision, *(step for step in steps if steps[step]), f"batch {self.batch_size}"])


def build_engine(original: Engine, plan: Plan, images: Tensor) -> Engine:
    """An engine that runs the original's model with the plan's speed-ups. The original is left as it is."""
    module = original.module
    if plan.fold or plan.channels_last or plan.cast:
        module = copy.deepcopy(module).requires_grad_(False)
    if plan.fold:
        _fold_batch_norm(Engine(module, original.device, 1), images[:1])
    if plan.channels_last:
        for parameter in module.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    dtype = getattr(torch, plan.precision)
    if plan.cast:
        _cast(Engine(module, original.device, 1), images[:1], dtype)
    return replace(
        original,
        module=module,
        batch_size=plan.batch_size,
        channels_last=plan.channels_last,
        dtype=dtype,
        compiled=_compile(module) if plan.compile else None,
        cuda_graphs=CudaGraphs() if plan.graphs else None,
        margin_error=plan.margin_error,
    )


def choose_plan(original: Engine, images: Tensor, passes: int, pixels: int = 1) -> Plan:
    """Try the speed-ups on `images`, and keep those that are accurate and pay off within `passes` passes.

    `pixels` is the smallest budget. A larger one tolerates more noise.
    """
    precision, on_gpu = _native_precision(original.device), original.device.type == "cuda"
    shown = -(-max(original.batch_size, FEWEST_EDITS) // EDITS_AN_IMAGE) if precision else 1
    rows = (torch.arange(shown) % len(images)).repeat_interleave(EDITS_AN_IMAGE if precision else 2)
    count, generator = len(rows), torch.Generator().manual_seed(0)
    positions = torch.randint(images.shape[2] * images.shape[3], (count, 1), generator=generator)
    edits = Edits(positions, CORNERS[torch.randint(8, (count, 1), generator=generator)])
    with seeded(0, original.device):
        clean = original.logits(images[:shown])[rows]
    classes = clean.argmax(1)

    def margins_of(engine: Engine) -> Tensor:
        with seeded(0, engine.device):  # so that a random model has the same noise in every engine
            return margin(engine.logits(images, rows, edits), classes)

    def seconds_of(engine: Engine) -> float:
        return min(timeit.repeat(lambda: margins_of(engine), number=1, repeat=3))

    plan, best, true_margins = Plan(batch_size=original.batch_size), original, margins_of(original)
    effect = (true_margins - margin(clean, classes)).square().mean().sqrt()
    rounding = 1e-4 * clean.abs().max()

    def options() -> Iterator[dict[str, Any]]:
        # These come first and alone, since reduced precision would hide a wrong fold.
        yield {"fold": True, "channels_last": True}
        if not plan.fold:
            yield {"channels_last": True}
            yield {"fold": True}
        if precision:
            yield {"precision": precision, "cast": True}
            if not plan.cast:
                yield {"precision": precision}
        if on_gpu and original.eot_samples == 1:
            yield {"graphs": True}
        if on_gpu and not branches(original.module) and passes * seconds_of(best) / count > COMPILE_AFTER_SECONDS:
            yield {"compile": True}

    for option in options():
        trial = plan.model_copy(update=option)
        try:
            errors = margins_of(engine := build_engine(original, trial, images)) - true_margins
        except Exception as error:  # a user's model may refuse any of these steps, and must still run
            log.debug("Not using %s: %s", option, error)
            continue
        if trial.precision == "float32":
            accurate = bool(errors.square().mean().sqrt() <= rounding)
        else:  # a shift that all edits of an image share cancels when they are compared
            accurate = bool(errors.view(shown, -1).var(1).mean().sqrt() <= MAX_ERROR * effect * math.sqrt(pixels))
        if accurate and "precision" in option and original.gradients:
            with seeded(0, original.device):
                accurate = gives_gradients(engine, images[:2]) or not gives_gradients(original, images[:2])
        if accurate and (not trial.compile or seconds_of(engine) * MIN_GAIN <= seconds_of(best)):
            margin_error = 0.0 if trial.precision == "float32" else 2 * float(errors.abs().max())
            plan, best = trial.model_copy(update={"margin_error": margin_error}), engine
    return plan


def _compile(module: nn.Module) -> Callable[[Tensor], Tensor]:
    # Without fullgraph, a model that branches on its data would be compiled again and again.
    compiled = torch.compile(module, fullgraph=True, options={"freezing": True})

    def run(images: Tensor) -> Any:
        # Batches shrink as images break, so the graph that is timed must serve every size.
        torch._dynamo.maybe_mark_dynamic(images, 0)
        return compiled(images)

    return run


def _native_precision(device: torch.device) -> str | None:
    if device.type == "cuda":
        return "float16"  # as fast as bfloat16, with three more bits
    return "bfloat16" if has_bfloat16(device) else None


class InFloat32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Any:
        with torch.autocast(features.device.type, enabled=False):
            return self.layer(features.float())


def _cast(engine: Engine, image: Tensor, dtype: torch.dtype) -> None:
    """Cast the weights of all layers but the last, since rounded logits would hide a pixel's effect."""
    names = {layer: name for name, layer in engine.module.named_modules() if type(layer) in (nn.Conv2d, nn.Linear)}
    calls: list[nn.Module] = []
    with hooked(names, before=lambda layer, inputs: calls.append(layer)):
        engine.logits(image)
    for layer, name in names.items():
        if [layer] == calls[-1:]:
            engine.module.set_submodule(name, InFloat32(layer))
        else:
            layer.to(dtype)


def _fold_batch_norm(engine: Engine, image: Tensor) -> None:
    """Fold each batch norm into the convolution that feeds it.

    Pairs are found by watching one pass, which also works for models that cannot be traced.
    """
    makers = WeakIdKeyDictionary()  # weak, since a defense may run the network dozens of times in a pass
    pairs: Counter[tuple[Any, Any]] = Counter()
    calls: Counter[nn.Module] = Counter()

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            makers[output] = module
        elif inputs[0] in makers:
            pairs[makers[inputs[0]], module] += 1

    names = {module: name for name, module in engine.module.named_modules()}
    convs = [module for module in names if type(module).__name__ in ("Conv2d", "Conv2dSame")]
    if norms := [module for module in names if type(module).__name__ in ("BatchNorm2d", "BatchNormAct2d")]:
        with hooked(convs + norms, after=watch):
            engine.logits(image)
    for (conv, norm), count in pairs.items():
        if count == calls[conv] == calls[norm] and norm.track_running_stats:
            engine.module.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
            engine.module.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
