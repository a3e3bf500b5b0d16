"""The part of an image that an attacker may change, such as the face of a traffic sign."""

import base64
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.randomness import integers
from robustbench_clo.core.types import Size


@dataclass(frozen=True, eq=False)
class Region:
    mask: Tensor
    """[height, width], true where a pixel may change."""

    @classmethod
    def whole(cls, size: Size | torch.Size, device: torch.device | None = None) -> Region:
        return cls(torch.ones(size, dtype=torch.bool, device=device))

    @classmethod
    def from_text(cls, text: str, size: Size) -> Region:
        length = size[0] * size[1]
        packed = zlib.decompressobj().decompress(base64.b64decode(text), length)  # the text may be a stranger's
        return cls(torch.from_numpy(np.unpackbits(np.frombuffer(packed, np.uint8), count=length)).bool().view(size))

    @cached_property
    def text(self) -> str:
        """The mask as a manifest stores it."""
        return base64.b64encode(zlib.compress(np.packbits(self.mask.numpy()).tobytes())).decode()

    @cached_property
    def positions(self) -> Tensor:
        """Its pixels, as `y * width + x`."""
        return self.mask.flatten().nonzero()[:, 0]

    @property
    def share(self) -> float:
        """The share of the image that it covers."""
        return len(self.positions) / self.mask.numel()

    def allows(self, positions: Tensor) -> Tensor:
        """Which of the positions are inside it or unused."""
        return self.mask.flatten()[positions] | (positions == UNUSED)

    def clipped(self, edits: Edits) -> Edits:
        """The edits without their pixels outside it."""
        if self.share == 1:
            return edits
        return Edits(edits.positions.masked_fill(~self.allows(edits.positions), UNUSED), edits.colors)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Uniformly random positions inside it."""
        return self.positions[integers(generator, *shape, high=len(self.positions))]

    def coverage(self, side: int) -> Tensor:
        """For each top left corner of a square, the share of the square that lies inside the region."""
        return F.avg_pool2d(F.avg_pool2d(self.mask[None].float(), (side, 1), 1), (1, side), 1)[0]
