"""Defenses that the attacks do not know, written as their authors would. Each is put before the ResNet-20."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def neighbours(images: Tensor, side: int = 3) -> Tensor:
    """[side² − 1, n, 3, height, width] of the pixels around each."""
    padded, (height, width) = F.pad(images, [side // 2] * 4, "reflect"), images.shape[2:]
    shifts = [(y, x) for y in range(side) for x in range(side) if (y, x) != (side // 2, side // 2)]
    return torch.stack([padded[..., y : y + height, x : x + width] for y, x in shifts])


def local_mean(maps: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(maps, side, 1, side // 2, count_include_pad=False)


def filled(images: Tensor, holes: Tensor, side: int) -> Tensor:
    """Holes take the mean of the other pixels nearby, or grey."""
    known = (~holes).to(images.dtype)
    return torch.where(holes, (local_mean(images * known, side) + 5e-4) / (local_mean(known, side) + 1e-3), images)


class Jpeg(nn.Module):
    """JPEG's lossy part: rounds the cosine transform of each 8×8 block, the higher frequencies more coarsely."""

    def __init__(self) -> None:
        super().__init__()
        at = torch.arange(8.0)
        cosines = torch.cos((2 * at + 1) * at[:, None] * math.pi / 16) / 2
        cosines[0] /= math.sqrt(2)
        luma = torch.tensor([0.299, 0.587, 0.114])
        colours = torch.stack([luma, (torch.eye(3)[2] - luma) / 1.772, (torch.eye(3)[0] - luma) / 1.402])
        steps = (4 + 3 * (at + at[:, None])) * torch.tensor([1.0, 2, 2]).view(3, 1, 1) / 255
        forward = torch.kron(colours, torch.kron(cosines, cosines)) / steps.view(-1, 1)
        self.register_buffer("analysis", forward.contiguous().view(192, 192))
        self.register_buffer("synthesis", forward.inverse().contiguous())

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            blocks = F.pixel_unshuffle(images - 0.5, 8).movedim(1, 3)
            restored = (blocks @ self.analysis.T).round() @ self.synthesis.T
        return (F.pixel_shuffle(restored.movedim(3, 1), 8) + 0.5).clamp(0, 1)


class BitDepth(nn.Module):
    """Feature squeezing to four bits a channel."""

    def forward(self, images: Tensor) -> Tensor:
        return (images * 15).round() / 15


class Morphology(nn.Module):
    """An opening and a closing by a 2×2 square, which remove every narrower bright or dark spot."""

    def forward(self, images: Tensor) -> Tensor:
        def closed(maps: Tensor) -> Tensor:
            return -F.max_pool2d(-F.max_pool2d(F.pad(maps, [1] * 4, "replicate"), 2, 1), 2, 1)

        return closed(-closed(-images))


class OutlierTest(nn.Module):
    """Fills in pixels that lie well over two deviations from the mean of their 5×5 window."""

    def forward(self, images: Tensor) -> Tensor:
        mean = local_mean(images, 5)
        deviation = (local_mean(images**2, 5) - mean**2).clamp(min=0).sqrt()
        return filled(images, ((images - mean).abs() > 2 * deviation + 0.08).any(1, keepdim=True), 5)


class ImpulseFilter(nn.Module):
    """Fills in pixels with a nearly saturated channel that their surroundings lack, as salt-and-pepper filters do."""

    def forward(self, images: Tensor) -> Tensor:
        impulse = ((images - 0.5).abs() > 0.42) & ((images - local_mean(images, 7)).abs() > 0.3)
        return filled(images, impulse.any(1, keepdim=True), 5)


class RandomResizing(nn.Module):
    """Enlarges each image by up to an eighth and crops it at random."""

    def forward(self, images: Tensor) -> Tensor:
        draws = torch.rand(len(images), 3, device=images.device)
        scale = 1 - draws[:, :1] / 8
        shift = (2 * draws[:, 1:] - 1) * (1 - scale)
        warp = torch.cat([scale[..., None] * torch.eye(2, device=images.device), shift[..., None]], 2)
        with torch.autocast(images.device.type, enabled=False):
            grid = F.affine_grid(warp, list(images.shape), align_corners=False)
            return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


class EdgeBlanking(nn.Module):
    """Fills in every region whose pixels differ from their neighbours more than a photo's do."""

    def forward(self, images: Tensor) -> Tensor:
        roughness = local_mean((images - local_mean(images, 3)).abs().mean(1, keepdim=True), 3)
        return filled(images, F.max_pool2d(roughness, 3, 1, 1) > 0.17, 9)


# The next four were kept aside until the attacks' design was final.


class TotalVariation(nn.Module):
    """A few steps of descent on the total variation, which flatten small spots and keep long edges."""

    def forward(self, images: Tensor) -> Tensor:
        for _ in range(4):
            padded = F.pad(images, [1] * 4, "replicate")
            around = padded[..., :-2, 1:-1], padded[..., 2:, 1:-1], padded[..., 1:-1, :-2], padded[..., 1:-1, 2:]
            images = images + 0.02 * sum(torch.tanh(4 * (each - images)) ** 3 for each in around)
        return images


class RankClamp(nn.Module):
    """Conservative smoothing: no value may lie outside the range of its eight neighbours."""

    def forward(self, images: Tensor) -> Tensor:
        around = neighbours(images)
        return images.clamp(around.amin(0), around.amax(0))


class PixelDeflection(nn.Module):
    """One pixel in twenty, at random, takes the mean of its surroundings."""

    def forward(self, images: Tensor) -> Tensor:
        return filled(images, torch.rand_like(images[:, :1]) < 0.05, 3)


class ChromaTest(nn.Module):
    """Fills in regions whose hue differs sharply from that around them."""

    def forward(self, images: Tensor) -> Tensor:
        chroma = images - images.mean(1, keepdim=True)
        odd = (chroma - local_mean(chroma, 5)).abs().amax(1, keepdim=True)
        return filled(images, F.max_pool2d(odd, 3, 1, 1) > 0.2, 9)
