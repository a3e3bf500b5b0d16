"""Type aliases that all packages share."""

import os
from collections.abc import Callable, Iterable, Mapping

Size = tuple[int, int]
"""An image's height and width."""

PathLike = str | os.PathLike[str]

Progress = Callable[[str, float], None]
"""A callback that gets the name of the current step and the share of it that is finished."""

Budgets = str | int | Iterable[int | str]

LabelMap = str | os.PathLike[str] | Mapping[str, int] | Mapping[int, int]


def no_progress(stage: str, share: float) -> None:
    pass


StoredLabelMap = dict[str, int] | str | None
"""A label map as it is stored: the model's index for each class name, or the name of a rule such as `sorted`."""
