"""Fills in the pixels that a mask hides."""

import torch
import torch.nn.functional as F
from torch import Tensor

GREY = 0.5
SPREAD, RADIUS = 0.8, 5
STEPS, RATE, MOMENTUM = 8, 0.6 / 16, 0.6


def greyed(images: Tensor, known: Tensor) -> Tensor:
    return torch.where(known, images, GREY)


def averaged(images: Tensor, known: Tensor) -> Tensor:
    """Each missing pixel gets the weighted mean of the known ones near it. Its own value has no effect."""
    images = torch.where(known, images, 0)
    sums, weights = _blurred(images).float(), _blurred(known.to(images.dtype)).float()
    means = sums / weights.clamp(min=1e-20)  # in float16, this bound would be zero
    return torch.where(known, images, means.to(images.dtype))


def interpolated(images: Tensor, known: Tensor) -> Tensor:
    """As `averaged`, and then a few gradient steps towards the biharmonic interpolation, which is sharper."""
    filled = averaged(images, known)
    rates, velocity = RATE * (~known).to(images.dtype), torch.zeros_like(filled)
    stencil = _biharmonic(images).expand(images.shape[1], 1, -1, -1)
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


def _biharmonic(images: Tensor) -> Tensor:
    """The 5×5 stencil. It is computed on the device, since a CUDA graph cannot record a copy from the CPU."""
    steps = torch.arange(-2, 3, device=images.device)
    squares = steps[:, None] ** 2 + steps**2
    return (20 * (squares == 0) - 8 * (squares == 1) + 2 * (squares == 2) + 1 * (squares == 4)).to(images.dtype)
