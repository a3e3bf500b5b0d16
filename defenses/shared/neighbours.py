"""The windows around every pixel, which the filters share."""

import torch.nn.functional as F
from torch import Tensor


def windows(images: Tensor, side: int, beyond: str = "reflect") -> Tensor:
    """[n, channels, height, width, side²] in raster order. Beyond the image lies its mirror image, or zeros."""
    return F.pad(images, [side // 2] * 4, beyond).unfold(2, side, 1).unfold(3, side, 1).flatten(4)
