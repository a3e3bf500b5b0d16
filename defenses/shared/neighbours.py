"""The windows around every pixel, which the filters share."""

import torch.nn.functional as F
from torch import Tensor


def windows(images: Tensor, side: int, beyond: str = "reflect") -> Tensor:
    """Each pixel's window as [n, channels, height, width, side²]. `beyond` is the mode that pads the image."""
    return F.pad(images, [side // 2] * 4, beyond).unfold(2, side, 1).unfold(3, side, 1).flatten(4)
