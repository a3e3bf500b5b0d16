"""Augments a whole batch at once, on its device."""

import torch
from torch import Tensor


def augmented(images: Tensor, rows: Tensor) -> Tensor:
    """Mirror half the images, and shift each by up to a sixteenth of its side, reflecting at the edges."""
    count, _, height, width = images.shape
    # Random numbers are assigned in the order of the rows, so that reordering a batch changes nothing.
    uniform = torch.rand(count, 3)[rows.argsort(stable=True).argsort()]

    def shifted(side: int, offset: Tensor) -> Tensor:
        most = max(1, side // 16)
        places = torch.arange(side) + (offset * (2 * most + 1)).long() - most
        return side - 1 - (side - 1 - places.abs()).abs()

    y, x = shifted(height, uniform[:, :1]), shifted(width, uniform[:, 1:2])
    y, x = y.to(images.device), torch.where(uniform[:, 2:] < 0.5, x.flip(1), x).to(images.device)
    image_index = torch.arange(count, device=images.device)
    return images.permute(0, 2, 3, 1)[image_index[:, None, None], y[:, :, None], x[:, None]].permute(0, 3, 1, 2)
