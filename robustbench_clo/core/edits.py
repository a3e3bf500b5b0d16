"""Sparse edits: the only thing that passes from an attack to the verifier."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

UNUSED = -1
CORNERS = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
"""The eight corners of the RGB cube. Corner i has the bits of i as its channels."""


@dataclass(frozen=True)
class Edits:
    """A batch of sparse edits, each of which sets some pixels of one image to new colours.

    Each edit is one row, and has a fixed number of slots for pixels. If a row names a position twice, the later colour
    is used.

    Args:
        positions: Integers [edits, slots] of `y * width + x`, or -1 for an unused slot.
        colors: Floats [edits, slots, 3] of RGB in [0, 1].

    Example:
        >>> import torch
        >>> edits = Edits(torch.tensor([[2 * 32 + 5]]), torch.ones(1, 1, 3))  # one white pixel at y=2, x=5
        >>> edits.paint(torch.zeros(1, 3, 32, 32), rows=torch.tensor([0]))[0, :, 2, 5]
        tensor([1., 1., 1.])
    """

    positions: Tensor
    colors: Tensor

    @classmethod
    def empty(cls, count: int, slots: int = 0, device: torch.device | None = None) -> Edits:
        """Make `count` edits that change nothing."""
        return cls(torch.full((count, slots), UNUSED, device=device), torch.zeros(count, slots, 3, device=device))

    @classmethod
    def between(cls, clean: Tensor, images: Tensor, slots: int) -> tuple[Tensor, Edits]:
        """Find the images that differ from `clean` in at most `slots` pixels at 8 bits, and return their edits too."""
        changed = (to_bytes(images) != to_bytes(clean)).any(1).flatten(1)
        sparse = (changed.sum(1) <= slots).nonzero()[:, 0]
        used, positions = changed[sparse].byte().topk(slots)
        colors = images.detach().flatten(2).mT[sparse[:, None], positions]
        return sparse, cls(positions.masked_fill(used == 0, UNUSED), colors)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Tensor | slice | tuple[slice, slice]) -> Edits:
        return Edits(self.positions[rows], self.colors[rows])

    def __setitem__(self, rows: Tensor, edits: Edits) -> None:
        """Overwrite rows with edits that use no more slots than these have."""
        slots = self.positions.shape[1]
        spare = max(0, slots - edits.positions.shape[1])
        positions, colors = F.pad(edits.positions, (0, spare), value=UNUSED), F.pad(edits.colors, (0, 0, 0, spare))
        if positions.shape[1] > slots:
            used_first = (positions == UNUSED).byte().argsort(dim=1, stable=True)[:, :slots]
            positions, colors = positions.gather(1, used_first), colors.take_along_dim(used_first[..., None], 1)
        self.positions[rows], self.colors[rows] = positions, colors

    def to(self, device: torch.device | str) -> Edits:
        """Return these edits on a device."""
        return Edits(self.positions.to(device), self.colors.to(device))

    def followed_by(self, later: Edits) -> Edits:
        """Append to each edit the slots of the same row of `later`."""
        return Edits(torch.cat([self.positions, later.positions], 1), torch.cat([self.colors, later.colors], 1))

    def canonical(self) -> Edits:
        """Round the colours to 8 bits, and keep only the last slot of each position. Slots keep their order."""
        colors = to_unit(to_bytes(self.colors))
        if (self.positions[:, :-1] < self.positions[:, 1:]).all():  # a patch is in order, and is slow to sort
            return Edits(self.positions.clone(), colors)
        ranked, order = self.positions.sort(dim=1, stable=True)
        ranked[:, :-1].masked_fill_(ranked[:, :-1] == ranked[:, 1:], UNUSED)
        return Edits(self.positions.scatter(1, order, ranked), colors)

    def paint(self, images: Tensor, rows: Tensor) -> Tensor:
        """Apply these canonical edits to copies of `images[rows]`, which are laid out channels last in memory."""
        canvas = images.permute(0, 2, 3, 1).index_select(0, rows.to(images.device))
        edit, slot = (self.positions != UNUSED).nonzero(as_tuple=True)
        where = edit * canvas.shape[1] * canvas.shape[2] + self.positions[edit, slot]
        canvas.view(-1, 3)[where.to(images.device)] = self.colors[edit, slot].to(images.device)
        return canvas.permute(0, 3, 1, 2)


def corner_colors(indices: Tensor) -> Tensor:
    """The colours [..., 3] of these `CORNERS`, on the indices' device."""
    return CORNERS.to(indices.device)[indices]


def row_numbers(values: Tensor) -> Tensor:
    """0, 1, 2 and so on for each row of a tensor, on its device."""
    return torch.arange(len(values), device=values.device)


def to_bytes(values: Tensor) -> Tensor:
    """Round floats in [0, 1] to uint8."""
    return (values.detach().float().clamp(0, 1) * 255).round().to(torch.uint8)


def to_unit(values: Tensor) -> Tensor:
    """Scale uint8 values to floats in [0, 1]."""
    return values.float() / 255


def luma(colors: Tensor) -> Tensor:
    """The grey level [..., 1] of RGB colours [..., 3], weighted as Pillow does. A grey colour keeps its exact value."""
    red, green, blue = torch.split(colors, 1, -1)
    level: Tensor = green + 0.299 * (red - green) + 0.114 * (blue - green)
    return level
