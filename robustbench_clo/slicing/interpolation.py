"""Fills in the pixels that a mask hides."""

import torch
import torch.nn.functional as F
from torch import Tensor

GREY = 0.5
SPREAD, RADIUS = 0.8, 5
STEPS, RATE, MOMENTUM = 8, 0.6 / 16, 0.6
BIHARMONIC = [[0, 0, 1, 0, 0], [0, 2, -8, 2, 0], [1, -8, 20, -8, 1], [0, 2, -8, 2, 0], [0, 0, 1, 0, 0]]


def greyed(images: Tensor, known: Tensor) -> Tensor:
    return torch.where(known, images, GREY)


def averaged(images: Tensor, known: Tensor) -> Tensor:
    """Each missing pixel gets the weighted mean of the known ones near it. Its own value has no effect."""
    images = torch.where(known, images, 0)
    means = _blurred(images) / _blurred(known.to(images.dtype)).clamp(min=1e-20)
    return torch.where(known, images, means.to(images.dtype))


def interpolated(images: Tensor, known: Tensor) -> Tensor:
    """As `averaged`, and then a few gradient steps towards the biharmonic interpolation, which is sharper."""
    filled = averaged(images, known)
    rates, velocity = RATE * (~known).to(images.dtype), torch.zeros_like(filled)
    stencil = images.new_tensor(BIHARMONIC).expand(images.shape[1], 1, -1, -1)
    for _ in range(STEPS):
        velocity = MOMENTUM * velocity - rates * F.conv2d(
            F.pad(filled, [2] * 4, "replicate"), stencil, groups=len(stencil)
        )
        filled = filled + velocity
    return filled.clamp(0, 1)


def _blurred(images: Tensor) -> Tensor:
    def matrix(length: int) -> Tensor:
        places = torch.arange(length, device=images.device, dtype=torch.float32)
        distances = (places[:, None] - places).abs()
        return torch.where(distances <= RADIUS, (-((distances / SPREAD) ** 2) / 2).exp(), 0).to(images.dtype)

    return matrix(images.shape[-2]) @ images @ matrix(images.shape[-1])
