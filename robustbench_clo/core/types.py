"""Type aliases that all packages share."""

import os
from collections.abc import Callable, Iterable, Mapping

Size = tuple[int, int]
"""Height and width."""

PathLike = str | os.PathLike[str]

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is finished."""

Budgets = str | int | Iterable[int | str]

LabelMap = str | os.PathLike[str] | Mapping[str, int] | Mapping[int, int]


def no_progress(stage: str, share: float) -> None:
    pass


StoredLabelMap = dict[str, int] | str | None
"""Class names with the model's indices, or `sorted`."""
