"""How a task is set up, in a form that can be stored."""

from pydantic import BaseModel

from robustbench_clo.core.types import StoredLabelMap
from robustbench_clo.plugins.chains import Stored


class Setup(BaseModel, frozen=True):
    """The options from which a task can be opened again. A model, defense or data set given as an object is None."""

    model: str | None
    checkpoint: str | None = None
    defense: Stored = None
    dataset: str | None
    split: str | None = None
    size: int | None = None
    test_size: bool = False
    crop: float | None = None
    label_map: StoredLabelMap = None
    restrict_classes: bool = False
    limit: int | None = None
    seed: int = 0
    keep_trained_on: bool = False
    selection: int = 1
    """The version of the rule by which `limit` chooses rows."""
