"""The attack success rate against the passes spent, which follows from the records' `found_at`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustbench_clo.records.scores import Row


class SuccessCurve(NamedTuple):
    """A step function at one budget. It starts at 0 passes with the images that smaller budgets broke."""

    queries: NDArray[np.int64]
    success_rate: NDArray[np.float64]


def success_curve(row: Row, found_at: NDArray[Any]) -> SuccessCurve:
    """`found_at` has a value for each of the row's images. Without a correct image, the rate is NaN."""
    found = np.sort(found_at[~np.isnan(found_at)]).astype(np.int64)
    queries = np.union1d(found, [0, row.queries])
    return SuccessCurve(queries, np.searchsorted(found, queries, "right") / (row.n_correct or np.nan))
