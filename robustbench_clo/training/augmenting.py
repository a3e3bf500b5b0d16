"""Augments a whole batch at once, on its device."""

import torch
from torch import Tensor


def augmented(images: Tensor, rows: Tensor) -> Tensor:
    """Mirror half the images, and shift each by up to a sixteenth of its side, reflecting at the edges."""
    count, _, height, width = images.shape
    # Draws go to images by their rank, so that the order within a batch changes nothing.
    draws = torch.rand(count, 3)[rows.argsort(stable=True).argsort()]

    def shifted(side: int, draw: Tensor) -> Tensor:
        most = max(1, side // 16)
        places = torch.arange(side) + (draw * (2 * most + 1)).long() - most
        return side - 1 - (side - 1 - places.abs()).abs()

    y, x = shifted(height, draws[:, :1]), shifted(width, draws[:, 1:2])
    y, x = y.to(images.device), torch.where(draws[:, 2:] < 0.5, x.flip(1), x).to(images.device)
    everyone = torch.arange(count, device=images.device)
    return images.permute(0, 2, 3, 1)[everyone[:, None, None], y[:, :, None], x[:, None]].permute(0, 3, 1, 2)
