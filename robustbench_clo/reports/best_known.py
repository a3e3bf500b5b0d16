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
    """The best known outcome under the threat of one result."""

    robust: NDArray[np.bool_]
    """The images that no stored edit within the threat breaks."""
    certified: NDArray[np.bool_]
    """The images that are certified against this threat, or against one that includes it."""
    row: Row
    """The result's row, with its accuracies replaced by the best known ones."""
    searches: Counter[tuple[str, int, int | None, int | str | None]]
    """The passes per image of the searches within this threat, keyed by attack, pixels, patch side and target."""


def best_known(results: Sequence[Result]) -> dict[Result, BestKnown]:
    """Pool the edits and certificates of results that share a classifier, a region, and images in the same order."""
    is_broken = ~np.stack([result.robust for result in results])
    correct = np.stack([result.correct for result in results])
    fewest_pixels = np.where(is_broken, np.stack([each.edit_pixels for each in results]) * correct, np.inf).min(0)
    smallest_side = np.where(is_broken, np.stack([each.edit_sides for each in results]) * correct, np.inf).min(0)
    robust_of = {
        result: smallest_side > result.row.side if result.row.side else fewest_pixels > result.pixels
        for result in results
    }
    unrefuted = [result for result in results if not (result.certified & ~robust_of[result]).any()]
    known = {}
    for result, robust in robust_of.items():
        row = result.row
        certified = np.any([result.certified, *(other.certified for other in unrefuted if _fits(result, other))], 0)
        n_robust, n_certified = int(robust.sum()), int(certified.sum())
        best = replace(row, **robust_shares(row.n, row.n_correct, n_robust))
        best = replace(best, converged=row.converged and row.n_robust - n_robust <= STILL_ARRIVING * row.n_correct)
        if n_certified:
            best = replace(best, certified_acc=n_certified / row.n, certified_acc_ci=wilson(n_certified, row.n))
        known[result] = BestKnown(robust, certified, best, Counter())
        for other in results:
            if (search := other.row).setting == "adaptive" and _fits(other, result):
                known[result].searches[search.attack, other.pixels, search.side, search.target] += search.queries
    return known


def _fits(inner: Result, outer: Result) -> bool:
    """Whether the threat of `outer` allows every edit that the threat of `inner` does."""
    if outer.row.side and not inner.row.side:
        return inner.pixels == 1
    return inner.pixels <= outer.pixels
