"""The labelled images of one work unit."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]
    """The images' row numbers in their image set."""
    names: Sequence[str]
    images: Tensor
    labels: Tensor

    def digest(self) -> str:
        digest = hashlib.sha256(repr((list(self.indices), self.names, self.labels.tolist())).encode())
        digest.update(self.images.contiguous().numpy().data)
        return digest.hexdigest()
