"""Order-changing edits, which make a PROSIS defense rank the image's patches differently.

No gradient shows such edits, and random steps rarely find them. Ranking costs no pass, so each trial is picked from
several candidates. Those that move many patches, and above all the first patch, are preferred.
"""

import torch
from torch import Tensor

from robustbench_clo.core.edits import Edits, row_numbers
from robustbench_clo.core.randomness import integers, uniform
from robustbench_clo.core.threats import Patch
from robustbench_clo.search.arena import Arena

SHARE = 0.1
"""The share of a search's passes that goes to these edits."""
CANDIDATES = 8


def change_the_order(arena: Arena, passes: int) -> None:
    """Spend the first of a search's `passes` on order-changing edits, if the model ranks patches."""
    if arena.tiles is None:
        return
    until = int(SHARE * passes)
    while len(rows := (opened := arena.open())[arena.passes[opened] < until]):
        best = arena.best[rows]
        ranks = arena.ranks(rows, best).repeat_interleave(CANDIDATES, 0)
        owners = row_numbers(rows).repeat_interleave(CANDIDATES)
        candidates = _candidates(arena, rows[owners], best[owners], ranks)
        new_ranks = arena.ranks(rows[owners], candidates)
        moved = (new_ranks != ranks).float().mean(1) + (new_ranks[:, 0] != ranks[:, 0])
        # The random factor gives small changes a chance, and keeps one large change from being tried every time.
        merit = moved * uniform(arena.generator, len(moved))
        arena.margins(rows, candidates[merit.view(-1, CANDIDATES).argmax(1) + CANDIDATES * row_numbers(rows)])


def _candidates(arena: Arena, rows: Tensor, best: Edits, ranks: Tensor) -> Edits:
    """Edits that each make one patch noisier or plainer.

    Patches early in the order are preferred, since the plainest patch is the one that the others are compared with.
    """
    assert arena.tiles is not None
    draws = uniform(arena.generator, 4, len(rows), 1)
    tiles = arena.tiles[ranks.gather(1, (ranks.shape[1] * draws[0] ** 3).long())[:, 0]]
    clean, plainer = arena.colors_at(rows, tiles), draws[1] < 0.4
    typical = clean.median(1, keepdim=True).values
    deviation = (clean - typical).abs().sum(2) * plainer + 0.05 * uniform(arena.generator, *tiles.shape)

    threat, width = arena.threat, arena.images.shape[3]
    if isinstance(threat, Patch):
        spot = tiles.gather(1, deviation.argmax(1, keepdim=True))
        offsets = integers(arena.generator, len(rows), 2, high=threat.side)
        corners = threat.within(torch.cat([spot // width, spot % width], 1) - offsets)
        positions = threat.positions(corners)
    else:
        positions = tiles.gather(
            1, deviation.argsort(1, descending=True)[:, torch.arange(threat.count) % tiles.shape[1]]
        )
    noise = uniform(arena.generator, *positions.shape, 3)
    noise = torch.where(draws[2, ..., None] < 0.5, noise[..., :1], noise.round())  # greys fill a histogram best
    edits = Edits(positions, torch.where(plainer[..., None], typical, noise))
    if not isinstance(threat, Patch):  # part of the best edit stays, so that changes of order add up
        kept = (uniform(arena.generator, *positions.shape) < 2 * draws[3] - 1) & (best.positions >= 0)
        edits.positions[kept], edits.colors[kept] = best.positions[kept], best.colors[kept]
    return edits
