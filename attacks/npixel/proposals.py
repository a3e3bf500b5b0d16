"""Proposes new groups of pixels for `npixel`, in the shapes, colours and places that have worked on this model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers
from robustbench_clo.core.randomness import integers, uniform, weighted
from robustbench_clo.search.arena import Arena

from ..shared.bandit import Bandit
from ..shared.palettes import Palette, draw_colors

SHAPES = {
    ("#",): 4.0,
    ("##", "##", "#. .#"): 1.0,
    ("###", "###", "#.. .#. ..#"): 0.3,
    ("## #.",): 0.5,
    ("## ##",): 1.0,
    ("####", "### .#.", "##. .##"): 0.3,
    (".#. ### .#.", "### ##."): 0.4,
    ("### ###",): 0.4,
    ("########",): 0.2,
    ("### ### ###",): 0.7,
    ("#### #### #### ####",): 0.4,
}
"""The variants of each shape, drawn row by row, and its prior weight. All are turned and mirrored at random."""
PALETTE_PRIORS = torch.tensor([6.0, 1, 1, 0.5, 1, 1, 0.7, 0.7])
"""The prior weight of each palette."""
FIRST_EXPLORATION, FULL_EXPLORATION_AFTER = 0.08, 100
"""The bandit's exploration rises to 1 over these passes, in which single pixels break most images of a weak model."""
CELLS = 16
"""Each image's map of sensitive places has this many cells a side."""


class Proposals:
    """Each arm of its bandit is one shape in one palette."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        shapes = [forms for forms in SHAPES if forms[0].count("#") <= arena.threat.count]
        self.slots = shapes[-1][0].count("#")
        self._offsets = torch.stack([_offsets(forms, self.slots) for forms in shapes]).to(arena.device)
        arms = [
            (shape, palette)
            for shape in range(len(shapes))
            for palette in Palette
            if shape or palette not in (Palette.CORNERS, Palette.MIXED)
        ]
        shape, palette = torch.tensor(arms).T
        self._sizes_on_cpu = torch.tensor([forms[0].count("#") for forms in shapes])[shape]
        self._in_corners = palette <= Palette.CORNERS
        self._shapes, self._palettes = shape.to(arena.device), palette.to(arena.device)
        self.sizes = self._sizes_on_cpu.to(arena.device)
        """Each arm's number of pixels."""
        self._image_size = arena.labels.new_tensor(arena.images.shape[2:])
        priors = torch.tensor([SHAPES[forms] for forms in shapes])[shape] * PALETTE_PRIORS[palette]
        self.bandit = Bandit(priors, arena.generator)
        self.bandit.exploration = FIRST_EXPLORATION
        self._grey_share = 0.7
        self._gains, self._trials = torch.zeros(2, len(arena.labels), CELLS * CELLS, device=arena.device)
        self._sensitivity, self._new_trials = torch.ones_like(self._gains), 0

    @property
    def usual_size(self) -> float:
        """The mean number of pixels in a proposed group."""
        return float(self.bandit.shares @ self._sizes_on_cpu.float())

    @property
    def corner_share(self) -> float:
        """The share of proposed groups that have corner colours."""
        return float(self.bandit.shares[self._in_corners].sum())

    def groups(self, rows: Tensor, arms: Tensor, places: Tensor) -> Edits:
        """Draw groups [rows, groups, slots] of the bandit's arms [rows, groups], placed at these (y, x)."""
        arena, size = self._arena, self._image_size
        slots = int(self.sizes[arms].max())
        forms = integers(arena.generator, *arms.shape, high=self._offsets.shape[1])
        offsets = self._offsets[self._shapes[arms], forms, :slots]
        inside = places.maximum(-offsets.amin(2)).minimum(size - 1 - offsets.amax(2))
        y, x = (inside[:, :, None] + offsets).clamp(min=0).minimum(size - 1).unbind(3)
        positions = y * size[1] + x
        clean = arena.colors_at(rows, positions.flatten(1)).view(*positions.shape, 3)
        colors = draw_colors(clean, self._palettes[arms], self._grey_share, arena.generator)
        spare = torch.arange(slots, device=arena.device) >= self.sizes[arms, None]
        return Edits(positions.masked_fill(spare, UNUSED), colors)

    def places(self, rows: Tensor, count: int) -> Tensor:
        """Draw places [rows, count, 2] as (y, x), mostly where earlier groups lowered the loss."""
        generator, size = self._arena.generator, self._image_size
        if region := self._arena.threat.region:
            weights = self._sensitivity[rows][:, self._cells_of(region.positions)]
            positions = region.positions[weighted(generator, weights, count)]
            return torch.stack(torch.unravel_index(positions, region.mask.shape), 2)
        cells = torch.multinomial(self._sensitivity[rows], count, True, generator=generator)
        within = uniform(generator, len(rows), count, 2)
        return ((torch.stack([cells // CELLS, cells % CELLS], 2) + within) * size / CELLS).long().minimum(size - 1)

    def learn(self, rows: Tensor, arms: Tensor, positions: Tensor, gains: Tensor) -> None:
        """Update the bandit and the maps from the gains [rows, trials] at these positions. Each row has one arm."""
        rewards = (gains.clamp(min=0) / self.sizes[arms, None]) ** 2
        self.bandit.reward(arms, rewards.amax(1))  # only the best are ever kept
        self.bandit.exploration = min(1, FIRST_EXPLORATION + int(self._arena.passes.max()) / FULL_EXPLORATION_AFTER)
        cells = self._cells_of(positions)
        self._gains.index_put_((rows[:, None], cells), rewards.sqrt(), accumulate=True)
        self._trials.index_put_((rows[:, None], cells), gains.new_ones(()), accumulate=True)
        self._new_trials += gains.numel()
        if self._new_trials >= 3 * len(self._gains):
            self._sensitivity, self._new_trials = self._smoothed(), 0

    def _cells_of(self, positions: Tensor) -> Tensor:
        height, width = self._arena.images.shape[2:]
        return positions // width * CELLS // height * CELLS + positions % width * CELLS // width

    def learn_greys(self, kept: Edits) -> None:
        """Propose pure changes of brightness as often as they occur among the pixels that were kept."""
        used = kept.positions != UNUSED
        shifts = kept.colors - self._arena.colors_at(row_numbers(kept.positions), kept.positions)
        greys = ((shifts >= 0).all(2) | (shifts <= 0).all(2))[used]
        self._grey_share = min(0.9, max(0.1, (int(greys.sum()) + 7) / (len(greys) + 10)))

    def _smoothed(self) -> Tensor:
        """Each image's local mean gains, shrunk toward the mean of all images where it has had few trials."""
        means = self._gains.sum(1, keepdim=True) / self._trials.sum(1, keepdim=True).clamp(min=1)
        maps = torch.stack([self._gains / means.clamp(min=1e-30), self._trials]).view(2, -1, CELLS, CELLS)
        gains, trials = F.avg_pool2d(F.avg_pool2d(maps, 3, 1, 1), 3, 1, 1).flatten(2)
        common = (gains.sum(0) + 0.5) / (trials.sum(0) + 0.5)
        return torch.pow((gains + 0.15 * common) / (trials + 0.15), 3) + 0.03


def _offsets(forms: tuple[str, ...], slots: int) -> Tensor:
    """The pixels' (y, x) from the middle one, which comes first, as [24, slots, 2]: 3 variants in 8 orientations."""
    turned = []
    for form in forms * (3 // len(forms)) + forms[: 3 % len(forms)]:
        pixels = torch.tensor([[mark == "#" for mark in line] for line in form.split()]).nonzero()
        pixels = pixels[(pixels - pixels.float().mean(0)).norm(dim=1).argsort(stable=True)]
        pixels = F.pad(pixels - pixels[0], (0, 0, 0, slots - len(pixels)))
        signs = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]])
        turned += [each * sign for each in (pixels, pixels.flip(1)) for sign in signs]
    return torch.stack(turned)
