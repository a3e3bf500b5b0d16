"""The state of `patch`: each image's current climb, and its best patch, which other images may borrow."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, row_numbers
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.best_edits import NOISE_DECAY, lowest_per_row

from ..shared.boundary import loss_for

STEP_SIZE = 0.25


@dataclass(frozen=True)
class Patches:
    corners: Tensor
    """The top left corners, as [n, 2] of (y, x)."""
    contents: Tensor
    """The colours, as [n, 3, side, side]."""

    def __getitem__(self, rows: Tensor) -> Patches:
        return Patches(self.corners[rows], self.contents[rows])

    def __setitem__(self, rows: Tensor, patches: Patches) -> None:
        self.corners[rows], self.contents[rows] = patches.corners, patches.contents


class Climbs:
    def __init__(self, arena: Arena) -> None:
        self.arena, self.loss = arena, loss_for(arena)
        everyone = row_numbers(arena.labels)
        self.admitted = torch.zeros_like(everyone, dtype=torch.bool)
        self.total_gain, self._noise = 0.0, arena.noise

        self.best, inherited = self._inherited()
        self.best_logits = self.loss.best_logits
        self.best_loss = self.loss(everyone, self.best_logits).masked_fill(~inherited, torch.inf)
        self.borrowed = torch.eye(len(everyone), dtype=torch.bool, device=arena.device)
        """Entry [i, j] says whether image i has tried the best patch of image j since that last changed."""

        self.current, self.current_loss = self.best[everyone], self.best_loss.clone()
        self.pace = torch.zeros_like(self.best_loss)
        """Each climb's recent gain per pass."""
        self.age = torch.zeros_like(self.best_loss)
        """The passes that each climb has used."""

        self.next_contents = self.current.contents.clone()
        """The iterate of the gradient steps, which may be worse than the current patch."""
        self.momentum = torch.zeros_like(self.next_contents)
        self.step_size = torch.full_like(self.best_loss, STEP_SIZE)

    def _inherited(self) -> tuple[Patches, Tensor]:
        """The squares around the best edits of a smaller budget or an earlier stage, and which images have one."""
        arena, patch, edits = self.arena, self.arena.patch, self.arena.best
        used = edits.positions != UNUSED
        places = torch.stack([edits.positions // patch.size[1], edits.positions % patch.size[1]], 1)
        low, high = places.masked_fill(~used[:, None], arena.pixels).amin(2), (places * used[:, None]).amax(2)
        corners = patch.within((low + high + 1 - patch.side) // 2)
        painted = edits.paint(arena.images, row_numbers(used))
        return Patches(corners, self.crop(painted, corners)), used.any(1)

    def rows(self, passes: int = 1) -> Tensor:
        """The images whose search has started, and which have this many passes left."""
        return (self.admitted & (self.arena.remaining() >= passes)).nonzero()[:, 0]

    def ahead(self, rows: Tensor) -> Patches:
        """The patches that the gradient steps have reached."""
        return Patches(self.current.corners[rows], self.next_contents[rows])

    def crop(self, images: Tensor, corners: Tensor) -> Tensor:
        side, positions = self.arena.patch.side, self.arena.patch.positions(corners)
        return images.flatten(2).take_along_dim(positions[:, None], 2).reshape(-1, 3, side, side)

    def clean_under(self, rows: Tensor, corners: Tensor) -> Tensor:
        side = self.arena.patch.side
        return self.arena.colors_at(rows, self.arena.patch.positions(corners)).mT.reshape(-1, 3, side, side)

    def begin(self, rows: Tensor, patches: Patches) -> None:
        """Give up the current climbs for these patches, which are not scored yet."""
        self.current[rows], self.next_contents[rows] = patches, patches.contents
        self.current_loss[rows], self.momentum[rows], self.pace[rows], self.age[rows] = torch.inf, 0, 0, 0

    def attempt(self, rows: Tensor, patches: Patches, passes: int = 1) -> None:
        """Score the patches, and go on from each row's best unless it is worse. Each has cost so many passes."""
        edits = self.arena.patch.edits(patches.corners, patches.contents)
        logits = self.loss.logits(rows, edits, self.current_loss[rows])
        moved = self.record(rows, patches, logits, passes)
        self.next_contents[moved] = self.current.contents[moved]

    def record(self, rows: Tensor, patches: Patches, logits: Tensor, passes: int) -> Tensor:
        """Keep what is no worse than before, and return the rows whose current patch changed."""
        loss = self.loss(rows, logits)  # NaN where no pass was left
        kept = lowest_per_row(rows, loss, loss <= self.current_loss[rows])  # ties too, to cross plateaus
        moved = rows[kept]
        gains = torch.zeros_like(self.pace)
        gains[moved] = (self.current_loss[moved] - loss[kept]).nan_to_num(0, 0, 0)
        self.current[moved], self.current_loss[moved] = patches[kept], loss[kept]
        self.total_gain += float(gains.sum())
        spent = passes * rows.bincount(minlength=len(gains))
        self.age += spent
        self.current_loss += NOISE_DECAY * self._noise * spent
        weight = (spent / (2 + self.age / 4)).clamp(max=1)
        self.pace = self.pace.lerp(gains / spent.clamp(min=1), weight)

        loss = self.loss.against_all(rows, logits)
        kept = kept[loss[kept] < self.best_loss[moved]]
        improved = rows[kept]
        self.best[improved], self.best_logits[improved] = patches[kept], logits[kept]
        self.best_loss[improved] = loss[kept]
        self.borrowed[:, improved] = False
        self.borrowed[improved, improved] = True
        return moved
