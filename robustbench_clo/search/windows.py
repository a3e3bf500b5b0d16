"""Estimates the logits of edits that differ from a base edit in one small square, at a fraction of a pass each."""

import math
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.randomness import seeded
from robustbench_clo.models.defense_hooks import branches
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.runtime.engine import Engine, batches
from robustbench_clo.runtime.windows.passes import WindowedPass

SPREAD = 8.0
"""On ResNet-50 this gives windows of 8, 6, 4 and 3 cells in the four stages."""
MAX_COST = 0.35
"""Windows that cost a larger share of a pass do not repay the base's own pass."""
MAX_BATCHES, MAX_CHANGES = 8, 128
"""A run holds as many images as give this many batches' work in windows, and each image at most so many windows."""

type Step = Callable[[Tensor, Tensor], Tensor]
"""Takes losses and their gradients, and returns the next contents."""

_COSTS: WeakKeyDictionary[Engine, dict[int, float | None]] = WeakKeyDictionary()


def window_cost(engine: Engine, size: torch.Size, side: int) -> float | None:
    """The share of a pass that a window around a square costs, or None if the model must run whole."""
    costs = _COSTS.setdefault(engine, {})
    if side not in costs:
        fits = side + 4 * SPREAD < min(size) and engine.eot_samples == 1 and not engine.labels_only
        costs[side] = _tried_cost(engine, size, side) if fits and not branches(engine.module) else None
    return costs[side]


def _tried_cost(engine: Engine, size: torch.Size, side: int) -> float | None:
    image = fixed_images(size)[:1].to(engine.device)
    contents = 1 - image[None, :, :, :side, :side]
    trial = WindowedPass(engine, image, torch.zeros(1, 1, 2), side, SPREAD, reused=True)
    with suppress(CloBenchError), explained("Windows failed"), seeded(0, engine.device), torch.enable_grad():
        first = trial.logits(contents)
        if trial.cost > MAX_COST:
            return None
        again = trial.logits(contents.requires_grad_(engine.gradients))
        if engine.gradients:
            torch.autograd.grad(again.sum(), contents)
        return trial.cost if torch.allclose(first, again, atol=0.02 * float(first.abs().max())) else None
    return None


def corners_around(changes: Edits, size: torch.Size, side: int) -> Tensor:
    """The top left corner [changes, 2] of a square inside the image that holds each change."""
    places, unused = _places(changes, size[1]), changes.positions == UNUSED
    corners = places.masked_fill(unused, max(size)).amin(2).minimum(places.new_tensor(size)[:, None] - side)
    if ((places - corners[..., None] >= side) & ~unused).any():
        raise CloBenchError(f"An attack screened a change that does not fit a square of {side}×{side}.")
    return corners.T


def _places(changes: Edits, width: int) -> Tensor:
    return torch.stack([changes.positions // width, changes.positions % width])


class Windows:
    """Some base images, and squares in each whose contents may be varied. The first estimate also runs the bases."""

    def __init__(self, engine: Engine, images: Tensor, corners: Tensor, side: int, reused: bool) -> None:
        """`corners` [images, squares, 2] holds the squares' top left corners."""
        cost = window_cost(engine, images.shape[2:], side) or 1
        most = min(2 * engine.batch_size, math.ceil(MAX_BATCHES * engine.batch_size / (cost * corners.shape[1])))
        self._images, self._corners, self._side, self._parts = images, corners, side, batches(len(images), most)
        self._passes = [
            WindowedPass(engine, images[part], corners[part].transpose(0, 1), side, SPREAD, reused)
            for part in self._parts
        ]

    def _contents(self) -> Tensor:
        """A copy of what the base images show in the squares, as [images, squares, 3, side, side]."""
        y, x = (self._corners[..., None] + torch.arange(self._side, device=self._corners.device)).unbind(2)
        images = row_numbers(self._corners)[:, None, None, None]
        return self._images.movedim(1, 3)[images, y[..., None], x[:, :, None]].movedim(4, 2).to(y.device)

    @property
    def base_logits(self) -> Tensor:
        return torch.cat([each.base_logits for each in self._passes])

    @torch.no_grad()
    def logits_under(self, changes: Edits) -> Tensor:
        """Estimates [images, squares, classes], with one of the canonical changes painted into each square."""
        contents, used = self._contents().flatten(0, 1), changes.positions != UNUSED
        y, x = (_places(changes, self._images.shape[3]) - self._corners.flatten(0, 1).T[..., None])[:, used]
        contents[used.nonzero()[:, 0], :, y, x] = changes.colors[used]
        return self._logits(contents.unflatten(0, self._corners.shape[:2]))

    def descend(self, loss: Callable[[Tensor], Tensor], allowed: Tensor, steps: int, step: Step) -> None:
        """Call `step` so many times for each image's only square, of which the `allowed` pixels may change."""
        contents = base = self._contents()[:, 0]
        for _ in range(steps):
            with torch.enable_grad():
                leaf = contents.detach().requires_grad_()
                losses = loss(self._logits(torch.where(allowed.view_as(base[:, :1]), leaf, base)[:, None])[:, 0])
                gradients = torch.autograd.grad(losses.sum(), leaf)[0].nan_to_num(0, 0, 0)
            contents = step(losses.detach(), gradients)

    def _logits(self, contents: Tensor) -> Tensor:
        """Differentiable estimates [images, squares, classes], each with one square's contents replaced."""
        pairs = zip(self._passes, self._parts, strict=True)
        return torch.cat([each.logits(contents[part].transpose(0, 1)).transpose(0, 1) for each, part in pairs])
