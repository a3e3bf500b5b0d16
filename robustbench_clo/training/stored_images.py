"""Finds training images among a model's weights, where a defense may have put them."""

import math

import torch
from torch import Tensor, nn

from robustbench_clo.core.edits import to_bytes
from robustbench_clo.core.files import digest_of


def count_stored_images(model: nn.Module, images: Tensor) -> int:
    """Count how many of these uint8 images [n, 3, height, width] the model's tensors hold.

    A copy may be in bytes or in [0, 1], with its channels first or last.
    """
    shape, stored = images.shape[1:], set[str]()
    for tensor in model.state_dict().values():
        if tensor.numel() and tensor.numel() % math.prod(shape) == 0:
            is_unit = tensor.is_floating_point() and bool(tensor.min() >= 0) and bool(tensor.max() <= 1)
            if is_unit or tensor.dtype == torch.uint8:
                values = to_bytes(tensor) if is_unit else tensor
                channels_last = values.reshape(-1, *shape[1:], 3).permute(0, 3, 1, 2)
                stored.update(map(digest_of, (*values.reshape(-1, *shape), *channels_last)))
    return len(stored.intersection(map(digest_of, images))) if stored else 0
