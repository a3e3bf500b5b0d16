"""The best edit according to the input gradient. It is exact on a linear model, and of little use on a deep one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import Edits
from robustbench_clo.core.threats import Patch
from robustbench_clo.search.arena import Arena

MAX_SHALLOW_REACH = 2.5
"""A model in which one pixel's effect spreads farther is too deep for the input gradient to predict it."""
PASSES_PER_RIVAL = 3
TOLERANCE = 0.25
"""The error allowed, as a share of the predicted gain. A larger one shows that the model is far from linear."""


def first_order_step(arena: Arena, passes: int) -> None:
    """On a shallow model, try the first-order optimum against each rival class, until the gradient predicts badly."""
    if not arena.has_gradients or (arena.reach or 0) > MAX_SHALLOW_REACH:
        return
    rivals = arena.clean_logits.scatter(1, arena.labels[:, None], -torch.inf).argsort(1, descending=True)[:, :-1]
    if arena.targets is not None:
        rivals = arena.targets[:, None]
    for rival in rivals.T[: passes // PASSES_PER_RIVAL]:

        def margin(rows: Tensor, logits: Tensor, rival: Tensor = rival) -> Tensor:
            return (logits.gather(1, arena.labels[rows, None]) - logits.gather(1, rival[rows, None]))[:, 0]

        if not len(rows := arena.open(PASSES_PER_RIVAL)):
            return
        clean, gradients = arena.gradients(rows, Edits.empty(len(rows), 0, arena.device), margin)
        colors = (gradients < 0).float()
        gains = (gradients * (arena.images[rows] - colors)).sum(1) * arena.region.mask
        positions = _best_positions(arena, gains)
        edits = Edits(positions, colors.flatten(2).mT.take_along_dim(positions[..., None], 1))
        predicted = gains.flatten(1).gather(1, positions).sum(1)
        achieved = margin(rows, clean) - margin(rows, arena.logits(rows, edits))
        if not ((achieved - predicted).abs() <= TOLERANCE * predicted).float().mean() > 0.5:
            return


def _best_positions(arena: Arena, gains: Tensor) -> Tensor:
    threat = arena.threat
    if not isinstance(threat, Patch):
        return gains.flatten(1).topk(threat.count).indices
    windows = F.avg_pool2d(F.avg_pool2d(gains, (threat.side, 1), 1), (1, threat.side), 1)
    return threat.positions(torch.stack(torch.unravel_index(windows.flatten(1).argmax(1), windows.shape[1:]), 1))
