"""An arm is one way of training. Its seeds are repeats and not rivals, so the leaderboard shows their mean."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from robustbench_clo.records.scores import Row

SEED = re.compile(r", seed \d+$")
AVERAGED = "clean_acc", "attack_acc", "certified_acc", "delta", "beta"


def arm_of(name: str) -> str:
    """The name without the `, seed N` that a study adds."""
    return SEED.sub("", name)


def seed_of(name: str) -> str:
    """The `, seed N` at the end of the name, if there is one."""
    return name.removeprefix(arm_of(name))


def mean_row(rows: Sequence[Row]) -> Row:
    """The first row, with the seeds' mean of each share and of each end of its interval."""
    if len(rows) == 1:
        return rows[0]
    means: dict[str, Any] = {"converged": all(row.converged for row in rows)}
    for share in AVERAGED:
        values, intervals = ([getattr(row, name) for row in rows] for name in (share, f"{share}_ci"))
        means[share] = None if None in values else fmean(values)
        means[f"{share}_ci"] = None if None in values else tuple(map(fmean, zip(*intervals, strict=True)))
    return replace(rows[0], **means)
