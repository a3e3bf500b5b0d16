"""One patch for all images (Brown et al. 2017), trained over random place, angle and scale on unscored images.

If the model takes smaller images, most steps see only a crop around the patch, which costs a fraction of a pass.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.protocols import PatchTraining

from .shared.placing import Placing, Rotation, Scale

RATE, LAST_RATE = 0.15, 0.015
STRIDE = 32
"""The side of a crop is a multiple of this, which is the total stride of most networks."""
TIGHT_UNTIL, CROPS_UNTIL = 0.8, 0.95
"""Tight crops end after the first share of the steps, and wider crops after the second. Whole images follow."""


@dataclass(frozen=True)
class UniversalPatch:
    preset: str | None = None
    steps: Annotated[int, Field(ge=1, le=10**6)] = 1000
    rotation: Rotation | None = None
    scale: Scale | None = None

    version: ClassVar[int] = 1
    searches: ClassVar[bool] = False
    threats: ClassVar[tuple[str, ...]] = ("patch",)

    @property
    def target(self) -> str | None:
        """The class to aim at, by any name that the model knows. ImageNet has toaster, goldfish and pineapple."""
        return self.preset

    def default_queries(self, pixels: int) -> int:
        return 1

    def run(self, arena: Arena) -> None:
        assert arena.trained is not None
        Placing.for_training(arena.patch.side, self.rotation, self.scale).try_once(arena, arena.trained[None])

    def train_patch(self, training: PatchTraining) -> Tensor:
        side = training.patch.side
        target = _easiest_class(training) if training.target is None else training.target
        colors = torch.full((3, side, side), 0.5, requires_grad=True)
        optimizer = torch.optim.Adam([colors], betas=(0.7, 0.99))
        for step, window in enumerate(_windows(training, self.steps)):
            gradient = self._gradient(training, colors, window, target)
            # Coarse patterns survive turning and scaling, so they are made to learn faster.
            sizes = [size for size in (3, 7) if 4 * size <= side]
            blurs = [math.sqrt(size) * F.avg_pool2d(gradient, size, 1, size // 2) for size in sizes]
            gradient = gradient + 0.4 * sum(blurs)
            colors.grad = gradient / gradient.square().mean().sqrt().clamp(min=1e-30)
            optimizer.param_groups[0]["lr"] = RATE + (LAST_RATE - RATE) * step / self.steps
            optimizer.step()
            colors.data.clamp_(0, 1)
            training.report(step / self.steps)
        return _opaque(colors.detach())

    def _gradient(self, training: PatchTraining, colors: Tensor, window: tuple[int, int], target: int) -> Tensor:
        whole, placing = training.patch.size, Placing.for_training(training.patch.side, self.rotation, self.scale)
        backgrounds = _backgrounds(training, 8 if math.prod(whole) > 64**2 else 32, window)
        gradient = torch.zeros_like(colors)
        for images in backgrounds.split(max(training.batch_size, 8 * (window != whole))):
            logits = training.forward(_pasted(images, colors, placing, training.generator))
            # In a crop the cross-entropy soon saturates, but the patch must keep gaining to outweigh a whole image.
            loss = -logits.log_softmax(1)[:, target] if window == whole else logits.mean(1) - logits[:, target]
            gradient += torch.autograd.grad(loss.sum(), colors)[0].nan_to_num(0, 0, 0)
        return gradient


def _windows(training: PatchTraining, steps: int) -> list[tuple[int, int]]:
    """The height and width of the crop that each step sees."""
    whole, tight = training.patch.size, STRIDE * max(2, math.ceil(1.25 * training.patch.side / STRIDE))
    if tight + STRIDE >= min(whole) or not _takes_crops(training, tight):
        return [whole] * steps
    sides = [tight + STRIDE * (step >= TIGHT_UNTIL * steps) for step in range(int(CROPS_UNTIL * steps))]
    return [(side, side) for side in sides] + [whole] * (steps - len(sides))


def _opaque(colors: Tensor) -> Tensor:
    return torch.cat([colors, torch.ones_like(colors[..., :1, :, :])], -3)


def _backgrounds(training: PatchTraining, count: int, size: tuple[int, int]) -> Tensor:
    """Random crops of random training images."""
    images, (height, width) = training.images, size
    choices = len(images), training.patch.size[0] - height + 1, training.patch.size[1] - width + 1
    rows, tops, lefts = (torch.randint(each, (count,), generator=training.generator).tolist() for each in choices)
    crops = [images[row, :, y : y + height, x : x + width] for row, y, x in zip(rows, tops, lefts, strict=True)]
    return to_unit(torch.stack(crops))


def _pasted(images: Tensor, colors: Tensor, placing: Placing, generator: torch.Generator) -> Tensor:
    pictures = _opaque(colors).expand(len(images), -1, -1, -1)
    return placing.edits(images, pictures, generator).paint(images, torch.arange(len(images)))


@torch.no_grad()
def _easiest_class(training: PatchTraining) -> int:
    """The class whose logit patches of noise raise most. It is the target if the user names none."""
    images, side = _backgrounds(training, training.batch_size, training.patch.size), training.patch.side
    noise = torch.rand(len(images), 3, side, side, generator=training.generator).round()
    patched = _pasted(images, noise, Placing(0, 1), training.generator)
    return int((training.forward(patched) - training.forward(images)).mean(0).argmax())


@torch.no_grad()
def _takes_crops(training: PatchTraining, side: int) -> bool:
    """Whether the model takes a crop as it is. If it enlarged it, the patch would be trained at the wrong scale."""
    crops = _backgrounds(training, max(2, min(4, training.batch_size)), (side, side))
    with suppress(CloBenchError):
        logits = training.forward(crops.clone())
        enlarged = training.forward(F.interpolate(crops, training.patch.size, mode="bilinear"))
        return bool((logits - enlarged).norm() > (logits - logits.roll(1, 0)).norm() / 4)
    return False
