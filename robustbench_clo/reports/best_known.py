"""What all stored evaluations of one classifier show together, across attacks, budgets and both threats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from robustbench_clo.core.intervals import wilson
from robustbench_clo.records.scores import STILL_ARRIVING, Row, robust_shares
from robustbench_clo.reports.results import Result


@dataclass(frozen=True)
class BestKnown:
    """For the threat of one result."""

    robust: NDArray[np.bool_]
    """The images that no stored edit within the threat breaks."""
    certified: NDArray[np.bool_]
    row: Row
    """The result's row with these figures."""
    searches: Counter[tuple[str, int, int | None, int | None]]
    """Passes per image of the searches whose every edit fits the threat, by attack, pixels, side and target."""


def best_known(results: Sequence[Result]) -> dict[Result, BestKnown]:
    """The results must be of one classifier on the same images, in one order."""
    broken = ~np.stack([result.robust for result in results])
    correct = np.stack([result.correct for result in results])
    fewest_pixels = np.where(broken, np.stack([each.edit_pixels for each in results]) * correct, np.inf).min(0)
    smallest_side = np.where(broken, np.stack([each.edit_sides for each in results]) * correct, np.inf).min(0)
    kept = {
        result: smallest_side > result.row.side if result.row.side else fewest_pixels > result.pixels
        for result in results
    }
    unrefuted = [result for result in results if not (result.certified & ~kept[result]).any()]
    known = {}
    for result, robust in kept.items():
        row = result.row
        certified = np.any([result.certified, *(other.certified for other in unrefuted if _fits(result, other))], 0)
        count, proven = int(robust.sum()), int(certified.sum())
        best = replace(row, **robust_shares(row.n, row.n_correct, count))
        best = replace(best, converged=row.converged and row.n_robust - count <= STILL_ARRIVING * row.n_correct)
        if proven:
            best = replace(best, certified_acc=proven / row.n, certified_acc_ci=wilson(proven, row.n))
        known[result] = BestKnown(robust, certified, best, Counter())
        for other in results:
            if (search := other.row).setting == "adaptive" and _fits(other, result):
                known[result].searches[search.attack, other.pixels, search.side, search.target] += search.queries
    return known


def _fits(inner: Result, outer: Result) -> bool:
    """Whether every edit of the first's threat is one of the second's."""
    if outer.row.side and not inner.row.side:
        return inner.pixels == 1
    return inner.pixels <= outer.pixels
