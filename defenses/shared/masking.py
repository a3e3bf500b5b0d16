"""What the defenses share that classify an image once under each of several masks."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from robustbench_clo.core.types import Size
from robustbench_clo.models.defended import network_pixels
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.modes import takes_channels_last
from robustbench_clo.models.sliced import TRIAL_PIXELS
from robustbench_clo.runtime.devices import batch_size_for
from robustbench_clo.slicing.certificates import is_batch_independent

TRIAL_MASKS = 4
"""The test that masked copies are independent runs on about this many copies of each image."""


class Masking(nn.Module):
    masks: Tensor
    """The pixels that each mask hides, as [masks, 1, height, width]."""

    def __init__(self, network: nn.Module, size: Size, masks: Tensor) -> None:
        super().__init__()
        self.network, self.size = network, size
        self._pixels = network_pixels(network, size)
        self._layout = torch.channels_last if takes_channels_last(network, size) else torch.contiguous_format
        self.register_buffer("masks", masks, persistent=False)

    def hide(self, images: Tensor, masks: Tensor) -> Tensor:
        """Copies of the images in which nothing is left of the pixels under each one's mask."""
        raise NotImplementedError

    def join(self, parts: Tensor) -> Tensor:
        return parts[:, 0]

    @torch.no_grad()
    def uncertified(self, images: Tensor) -> str | None:
        masks = self.masks[:: max(1, len(self.masks) // TRIAL_MASKS)]
        affordable = max(2, TRIAL_PIXELS // (len(masks) * self._pixels))
        images = torch.cat([fixed_images(self.size)[::2].to(images), images[:affordable]])
        copies = [self.hide(image.expand(len(masks), -1, -1, -1), masks).contiguous() for image in images]
        return None if is_batch_independent(self.run, copies) else "its masked copies influence each other"

    def under_each_mask(self, images: Tensor) -> Tensor:
        """The logits [n, masks, classes]. Gradient checkpointing keeps one batch in memory."""
        entries = torch.cartesian_prod(torch.arange(len(images)), torch.arange(len(self.masks)))
        pieces = [
            checkpoint(self._masked_rows, images, *piece.T, use_reentrant=False)
            if images.requires_grad
            else self._masked_rows(images, *piece.T)
            for piece in entries.split(self.batch_size)
        ]
        return torch.cat(pieces).view(len(images), len(self.masks), -1)

    def _masked_rows(self, images: Tensor, rows: Tensor, masks: Tensor) -> Tensor:
        return self.run(self.hide(images[rows], self.masks[masks]))

    def run(self, images: Tensor) -> Tensor:
        pieces = (piece.clone(memory_format=self._layout) for piece in images.split(self.batch_size))
        return torch.cat([self.network(piece).float() for piece in pieces])

    @property
    def batch_size(self) -> int:
        return batch_size_for(self.masks.device, self._pixels)
