"""Estimates the effect of many distant pixels in one partial pass.

A full-size pixel change is far outside the range of the input gradient. Halfway through a network it has become a
small, still local change of the features, where the gradient does predict the loss. So we run the first half
exactly and linearise the second.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from robustbench_clo.core.edits import Edits
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.hooks import hooked, run_until
from robustbench_clo.core.logits import Loss, loss_of
from robustbench_clo.core.randomness import fresh_seed, seeded
from robustbench_clo.models.defense_hooks import caches_slices, rearranges
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.modes import is_readable
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.attention import Isolating, Recording

MAX_REACH = 0.75
"""A probe layer's reach is at most this times the square root of the image's side.

Deeper layers predict better, but blur neighbouring probes together.
"""
PROBE_ERRORS = CloBenchError, IndexError, RuntimeError
"""These arise if the model fails with the layer's output replaced, if it skips the layer, or if the shape varies."""


@dataclass(frozen=True)
class ProbeLayer:
    """A layer on which the model's output wholly depends, and whose own output is still a map of the image."""

    engine: Engine
    layer: nn.Module
    map_size: torch.Size
    reach: float
    """How far one pixel's influence has spread at this layer, as a root mean square distance in pixels."""
    has_tokens: bool = False

    def effects(self, images: Tensor, rows: Tensor, edits: Sequence[Edits], loss: Loss) -> Tensor:
        """The maps of `Arena.probe` for one batch. The first edits are the base. A batch that fails is halved."""
        painted = (each.paint(images, rows) for each in edits)
        effects = self._effects(next(painted), painted, loss_of(loss, rows))
        if effects is not None or len(rows) == 1:
            return (torch.zeros(1, len(edits) - 1, *self.map_size) if effects is None else effects).to(rows.device)
        halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
        return torch.cat([self.effects(images, rows[half], [each[half] for each in edits], loss) for half in halves])

    def _effects(self, images: Tensor, variants: Iterable[Tensor], loss: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Maps [images, variants, height, width] of what each place adds to the loss, or None if that fails.

        The model may branch around the layer, or the gradients may not fit in memory.
        """
        with suppress(*PROBE_ERRORS):
            seed = fresh_seed()  # with the same noise, a random model's features differ only by the probes
            with seeded(seed, self.engine.device):
                features, gradient = self._linearise(images, loss)
            maps = [_spatial_sum((self._features(each, seed) - features).float() * gradient) for each in variants]
            if maps[0].shape == (len(images), *self.map_size):
                return torch.stack(maps, 1).nan_to_num(0, 0, 0)
        return None

    @torch.enable_grad()
    def _linearise(self, images: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The layer's output, and the gradient of the loss with respect to it."""
        leaves = []

        def make_leaf(output: Tensor) -> Tensor:
            leaves.append(output.detach().requires_grad_())
            return leaves[0].clone()  # the next layer may work in place

        total = loss(self._run(images, make_leaf)).sum()
        with explained("The layer has no gradient"):
            return leaves[0].detach(), torch.autograd.grad(total, leaves)[0]

    @torch.no_grad()
    def _features(self, images: Tensor, seed: int) -> Tensor:
        with seeded(seed, self.engine.device):
            return run_until(self.layer, partial(self.engine.forward, images), "output")

    def _run(self, images: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        with self.layer.register_forward_hook(lambda layer, inputs, output: change(output)):
            return self.engine.forward(images)

    def works_on(self, image: Tensor) -> bool:
        """Check that no path bypasses the layer, and that its gradient responds to a very different image.

        With the layer's output fixed, the image and its negative must get the same logits.
        """
        with suppress(*PROBE_ERRORS), torch.no_grad():
            features, outputs = self._features(image.clone(), 0), []
            for shown in (image.clone(), 1 - image):
                with seeded(0, self.engine.device):
                    outputs.append(self._run(shown, lambda output: features.clone()))
            if torch.allclose(outputs[0], outputs[1], rtol=0, atol=1e-4 * float(outputs[0].abs().max())):
                effects = self._effects(image.clone(), [1 - image], lambda logits: logits.var(1))
                return effects is not None and bool(effects.any())
        return False


class TokenProbe(ProbeLayer):
    """A transformer's last map of tokens. Each cell of its effects belongs to the pixels of that token alone."""

    def _effects(self, images: Tensor, variants: Iterable[Tensor], loss: Callable[[Tensor], Tensor]) -> Tensor | None:
        def keep(output: Tensor) -> Tensor:
            last.append(output)
            return output.clone()

        with suppress(*PROBE_ERRORS):
            seed, last = fresh_seed(), list[Tensor]()
            with seeded(seed, self.engine.device), torch.enable_grad(), Recording() as recording:
                logits = self._run(images.detach().requires_grad_().clone(), keep)
                total = loss(logits).sum()
            if not recording.attentions:
                return None
            with explained("The attention has no gradient"):
                gradient, *others = torch.autograd.grad(total, [last[0], *recording.outputs])
            for attention, each in zip(recording.attentions, others, strict=True):
                attention.gradient = each.float()
            maps = []
            for variant in variants:
                with Isolating(recording.attentions) as isolating:
                    change = self._features(variant, seed) - last[0].detach()
                maps.append(_spatial_sum(((change.float() * gradient).sum(2) + isolating.effects)[..., None]))
            return torch.stack(maps, 1).nan_to_num(0, 0, 0)
        return None


_PROBE_LAYERS: WeakKeyDictionary[Engine, ProbeLayer | None] = WeakKeyDictionary()


def probe_layer_of(engine: Engine, size: torch.Size) -> ProbeLayer | None:
    """The deepest layer that can serve as a probe layer, or None if the model cannot be probed."""
    if engine not in _PROBE_LAYERS:
        # A probe runs all slices, so with a slice cache it costs more than trying its pixels one by one.
        _PROBE_LAYERS[engine] = None if caches_slices(engine.module) else _find_probe_layer(engine, size)
    return _PROBE_LAYERS[engine]


def _find_probe_layer(engine: Engine, size: torch.Size) -> ProbeLayer | None:
    # The identity makes the image itself the last candidate. Probing there uses the plain input gradient.
    identity = nn.Identity()
    eager = replace(engine, module=nn.Sequential(identity, engine.module), compiled=None, cuda_graphs=None)
    # A resumed run gets here with other images, so this must not depend on them or advance the random generators.
    image = fixed_images(size)[:1].to(engine.device)
    clean, maps = (None, {}) if rearranges(engine.module) else _maps(eager, image.clone())
    if clean is None or len(maps) == 1:  # only the image is left, which needs no trial
        return ProbeLayer(eager, identity, size, 0.0) if engine.gradients else None
    candidates = _candidates(eager, image, clean, maps)
    local = (layer for layer in reversed(candidates) if layer.reach <= MAX_REACH * math.sqrt(min(size)))
    last = candidates[1:][-1:]
    tokens = [
        TokenProbe(eager, each.layer, each.map_size, min(size) / min(each.map_size) / 2)
        for each in last
        if each.has_tokens
    ]
    with seeded(0, engine.device):
        return next((layer for layer in chain(tokens, local) if layer.works_on(image)), None)


def _candidates(engine: Engine, image: Tensor, clean: Tensor, before: dict[nn.Module, Tensor]) -> list[ProbeLayer]:
    """Each layer of the clean image's `_maps`, with how far a small change has spread there."""
    spot = image.shape[2] * 4 // 9, image.shape[3] * 5 // 9
    largest_effect, after, side = 0.0, before, 1
    # A filter may remove a lone pixel, and then only a block shows how far changes spread.
    for block in (1, min(5, 2 * (min(image.shape[2:]) // 8) + 1)):
        changed = image.clone()
        down, across = (slice(at - block // 2, at + block // 2 + 1) for at in spot)
        changed[0, :, down, across] = image[0, :, *spot].mean() < 0.5
        logits, maps = _maps(engine, changed)
        if (effect := float((logits - clean).norm()) / block**3) >= largest_effect:
            largest_effect, after, side = effect, maps, block
    probes = []
    for layer, output in before.items():
        if layer in after and after[layer].shape == output.shape:
            change = _spatial_sum((after[layer] - output).square())[0].cpu()
            axes = zip(change.shape, image.shape[2:], spot, strict=True)
            dy, dx = ((torch.arange(cells) + 0.5) * length / cells - 0.5 - at for cells, length, at in axes)
            if min(change.shape) > 1:
                spread = (change * (dy[:, None] ** 2 + dx**2)).sum() / change.sum() - (side**2 - 1) / 6
                probes.append(
                    ProbeLayer(engine, layer, change.shape, float(spread.clamp(min=0).sqrt()), output.ndim == 3)
                )
    return probes


def _maps(engine: Engine, image: Tensor) -> tuple[Tensor, dict[nn.Module, Tensor]]:
    """The logits of one image, and the feature map of each layer that runs once."""
    outputs: dict[nn.Module, Tensor | None] = {}

    def watch(layer: nn.Module, inputs: Any, output: Any) -> None:
        is_map = is_readable(output) and output.ndim in (3, 4) and len(output) == 1
        outputs[layer] = output.detach().to(torch.float32, copy=True) if is_map and layer not in outputs else None

    with hooked(engine.module.modules(), after=watch), torch.no_grad(), seeded(0, engine.device):
        logits = engine.forward(image)
    return logits, {layer: output for layer, output in outputs.items() if output is not None}


def _spatial_sum(values: Tensor) -> Tensor:
    """Sum over channels, for maps with channels first or last and for a transformer's square grid of tokens."""
    if values.ndim == 3:
        side = math.isqrt(values.shape[1])
        return values[:, -side * side :].sum(2).reshape(-1, side, side)
    return values.sum(3 if values.shape[1] == values.shape[2] != values.shape[3] else 1)
