"""How a task is set up, in a form that can be stored."""

from typing import Annotated

from pydantic import BaseModel

from robustbench_clo.core.stored import IF_SET
from robustbench_clo.core.types import StoredLabelMap
from robustbench_clo.models.wrappers import Normalisation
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
    mean: Annotated[tuple[float, ...] | None, IF_SET] = None
    std: Annotated[tuple[float, ...] | None, IF_SET] = None
    label_map: StoredLabelMap = None
    restrict_classes: bool = False
    limit: int | None = None
    seed: int = 0
    keep_trained_on: bool = False
    selection: int = 1
    """The version of the rules by which inputs are read and `limit` chooses rows."""
    by_content: Annotated[bool, IF_SET] = False
    """True if the images are those of a board, which are found by their content and not by `limit`."""

    @property
    def normalisation(self) -> Normalisation | None:
        return Normalisation(self.mean, self.std) if self.mean and self.std else None

    @property
    def reads_normalisation(self) -> bool:
        """Whether a checkpoint's own normalisation applies. Results of earlier releases were made without it."""
        return self.selection >= 3
