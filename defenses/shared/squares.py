"""Square regions of images, which the defenses against patches size, cut out and paste."""

import math

import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.threats import Patch, parse_budgets, threats_of
from robustbench_clo.core.types import Size

SHARE = 0.025


def patch_side(defense: str, budget: str | None, size: Size, share: float = SHARE) -> int:
    """The side of a patch written as a budget, such as 5x5 or 2%. By default it covers `share` of the image."""
    if budget is None:
        return max(1, min(*size, math.isqrt(int(share * size[0] * size[1]))))
    threat, *others = threats_of(parse_budgets(budget), size)
    if others or not isinstance(threat, Patch):
        raise CloBenchError(f"{defense}'s option {budget} is not one patch. Write it as 5x5 or 2%.")
    return threat.side


def cut(images: Tensor, corners: Tensor, side: int) -> Tensor:
    """The squares [n, channels, side, side] with these top left corners [n, 2]."""
    return images.flatten(2).take_along_dim(_positions(corners, side, images), 2).view(len(images), -1, side, side)


def paste(images: Tensor, corners: Tensor, squares: Tensor) -> Tensor:
    """Copies of the images with the squares at these top left corners [n, 2]."""
    positions = _positions(corners, squares.shape[2], images).expand(-1, images.shape[1], -1)
    return images.flatten(2).scatter(2, positions, squares.flatten(2).to(images)).view(images.shape)


def _positions(corners: Tensor, side: int, images: Tensor) -> Tensor:
    square = Patch(side, (images.shape[2], images.shape[3]), "")
    return square.positions(corners.cpu()).to(images.device)[:, None]


def highest(values: Tensor, side: int) -> Tensor:
    """For each map [n, 1, height, width], the corner of the square with the highest sum."""
    sums = values[:, 0].unfold(1, side, 1).sum(3).unfold(2, side, 1).sum(3)
    return torch.stack(torch.unravel_index(sums.flatten(1).argmax(1), sums.shape[1:]), 1)
