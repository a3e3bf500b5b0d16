"""New groups of pixels for `npixel`: the shapes, colours and places that have moved this model so far."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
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
"""Each kind's forms, row by row, and its prior weight. All are turned and mirrored at random."""
PALETTES = torch.tensor([6.0, 1, 1, 0.5, 1, 1, 0.7, 0.7])
"""The prior weight of each palette."""
FIRST_EXPLORATION, FULL_EXPLORATION_AFTER = 0.08, 100
"""Most images of a weak model fall to lone pixels within so many passes, so other groups are tried little at first."""
CELLS = 16
"""A side of the map of each image's sensitive places."""


class Proposals:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        shapes = [forms for forms in SHAPES if forms[0].count("#") <= arena.threat.count]
        self.slots = shapes[-1][0].count("#")
        self._offsets = torch.stack([_offsets(forms, self.slots) for forms in shapes])
        arms = [
            (shape, palette)
            for shape in range(len(shapes))
            for palette in Palette
            if shape or palette not in (Palette.CORNERS, Palette.MIXED)
        ]
        self._shapes, self._palettes = torch.tensor(arms).T
        self.sizes = torch.tensor([forms[0].count("#") for forms in shapes])[self._shapes]
        """Each arm's number of pixels."""
        priors = torch.tensor([SHAPES[forms] for forms in shapes])[self._shapes] * PALETTES[self._palettes]
        self.bandit = Bandit(priors, arena.generator)
        self.bandit.exploration = FIRST_EXPLORATION
        self._grey_share = 0.7
        self._gains, self._trials = torch.zeros(2, len(arena.labels), CELLS * CELLS)
        self._sensitivity, self._news = torch.ones_like(self._gains), 0

    @property
    def usual_size(self) -> float:
        return float(self.bandit.shares @ self.sizes.float())

    @property
    def corner_share(self) -> float:
        return float(self.bandit.shares[self._palettes <= Palette.CORNERS].sum())

    def groups(self, rows: Tensor, arms: Tensor, places: Tensor) -> Edits:
        """Groups [rows, groups, slots] of these arms [rows, groups] at these (y, x)."""
        arena, size = self._arena, torch.tensor(self._arena.images.shape[2:])
        slots = int(self.sizes[arms].max())
        forms = torch.randint(self._offsets.shape[1], arms.shape, generator=arena.generator)
        offsets = self._offsets[self._shapes[arms], forms, :slots]
        inside = places.maximum(-offsets.amin(2)).minimum(size - 1 - offsets.amax(2))
        y, x = (inside[:, :, None] + offsets).clamp(min=0).minimum(size - 1).unbind(3)
        positions = y * size[1] + x
        clean = arena.colors_at(rows, positions.flatten(1)).view(*positions.shape, 3)
        colors = draw_colors(clean, self._palettes[arms], self._grey_share, arena.generator)
        return Edits(positions.masked_fill(torch.arange(slots) >= self.sizes[arms, None], UNUSED), colors)

    def places(self, rows: Tensor, count: int) -> Tensor:
        """[rows, count, 2] of (y, x), mostly where earlier groups gained."""
        generator, size = self._arena.generator, torch.tensor(self._arena.images.shape[2:])
        cells = torch.multinomial(self._sensitivity[rows], count, True, generator=generator)
        within = torch.rand(len(rows), count, 2, generator=generator)
        return ((torch.stack([cells // CELLS, cells % CELLS], 2) + within) * size / CELLS).long().minimum(size - 1)

    def learn(self, rows: Tensor, arms: Tensor, positions: Tensor, gains: Tensor) -> None:
        """From the gains [rows, trials] of groups at these positions. The trials of a row share its arm."""
        rewards = (gains.clamp(min=0) / self.sizes[arms, None]) ** 2
        self.bandit.reward(arms, rewards.amax(1))  # only the best are ever kept
        self.bandit.exploration = min(1, FIRST_EXPLORATION + int(self._arena.passes.max()) / FULL_EXPLORATION_AFTER)
        height, width = self._arena.images.shape[2:]
        cells = positions // width * CELLS // height * CELLS + positions % width * CELLS // width
        self._gains.index_put_((rows[:, None], cells), rewards.sqrt(), accumulate=True)
        self._trials.index_put_((rows[:, None], cells), torch.ones(()), accumulate=True)
        self._news += gains.numel()
        if self._news >= 3 * len(self._gains):
            self._sensitivity, self._news = self._smoothed(), 0

    def learn_greys(self, kept: Edits) -> None:
        """Changes of brightness alone become as common as they are among the pixels that were kept."""
        used = kept.positions != UNUSED
        shifts = kept.colors - self._arena.colors_at(torch.arange(len(kept)), kept.positions)
        greys = ((shifts >= 0).all(2) | (shifts <= 0).all(2))[used]
        self._grey_share = min(0.9, max(0.1, (int(greys.sum()) + 7) / (len(greys) + 10)))

    def _smoothed(self) -> Tensor:
        """Each image's own mean gains nearby, drawn toward those of all images where it has few trials."""
        means = self._gains.sum(1, keepdim=True) / self._trials.sum(1, keepdim=True).clamp(min=1)
        maps = torch.stack([self._gains / means.clamp(min=1e-30), self._trials]).view(2, -1, CELLS, CELLS)
        gains, trials = F.avg_pool2d(F.avg_pool2d(maps, 3, 1, 1), 3, 1, 1).flatten(2)
        common = (gains.sum(0) + 0.5) / (trials.sum(0) + 0.5)
        return torch.pow((gains + 0.15 * common) / (trials + 0.15), 3) + 0.03


def _offsets(forms: tuple[str, ...], slots: int) -> Tensor:
    """[24, slots, 2] of the pixels' (y, x) from the middle one, which is first, for each form and turn."""
    turned = []
    for form in forms * (3 // len(forms)) + forms[: 3 % len(forms)]:
        pixels = torch.tensor([[mark == "#" for mark in line] for line in form.split()]).nonzero()
        pixels = pixels[(pixels - pixels.float().mean(0)).norm(dim=1).argsort(stable=True)]
        pixels = F.pad(pixels - pixels[0], (0, 0, 0, slots - len(pixels)))
        signs = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]])
        turned += [each * sign for each in (pixels, pixels.flip(1)) for sign in signs]
    return torch.stack(turned)
