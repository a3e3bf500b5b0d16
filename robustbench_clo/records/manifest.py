"""The manifest, which describes one stored evaluation and names the files of its records."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from robustbench_clo.core.files import key_of
from robustbench_clo.core.regions import Region
from robustbench_clo.core.stored import StoredValue
from robustbench_clo.data.framing import Framing
from robustbench_clo.models.folder import HistoryPoint
from robustbench_clo.models.tuning import Plan
from robustbench_clo.records.identity import Identity
from robustbench_clo.records.record import FORMAT_VERSION
from robustbench_clo.records.setup import Setup


class Unit(BaseModel, frozen=True):
    """The smallest piece of work: one attack on a few images, at every budget."""

    key: str
    """A hash of all that affects its records, and the name of their file."""
    images_digest: str
    indices: list[int]


class Manifest(StoredValue, frozen=True):
    """Describes one attack on one task. It is written before the records, so it may name unfinished units."""

    format_version: int = FORMAT_VERSION
    model: str
    defense: str | None
    dataset: str
    attack: str
    searches: bool
    budgets: list[str]
    queries: int
    default_queries: int
    target: int | str | None
    weights_digest: str
    code_digest: str
    identity: Identity
    setup: Annotated[Setup, Field(alias="recipe")]
    framing: Framing
    plan: Plan
    units: list[Unit]
    source: str | None = None
    """The model on which a transfer was crafted."""
    flags: list[str] = []
    """What the checks found in the model."""
    vote_seeds: Annotated[list[int], Field(alias="jury_seeds")] = []
    """The seeds of the majority vote that labels images for a random model."""
    gradients: bool | None = None
    score_stages: list[str] = []
    converges: bool | None = None
    """The attack's trait of this name. Evaluations from before 0.7.0 lack it."""
    patches: dict[str, str] = {}
    """For each budget, the key of the universal patch that was trained."""
    chance: float = 0.0
    """The accuracy of guessing."""
    trained_with: str | None = None
    """The defense inside a trained model."""
    images_key: str = ""
    """A hash of the images and their labels as the data set holds them, before any preprocessing for the model."""
    image_keys: list[str] = []
    """A hash of each image alone, by which evaluations in different orders are paired."""
    trained_on: int = 0
    """How many of the images the model is known to have been trained on."""
    class_names: dict[int, str] = {}
    """The name of the class of each label."""
    parameters: int | None = None
    latency_ms: float | None = None
    """The fp32 time per image in a batch. It is the lowest of all runs of this evaluation."""
    history: list[HistoryPoint] = []

    @property
    def region(self) -> Region | None:
        return Region.from_text(self.identity.region, self.framing.size) if self.identity.region else None

    @property
    def key(self) -> str:
        return evaluation_key(self.units)


def evaluation_key(units: Sequence[Unit]) -> str:
    """The name of the manifest's file."""
    return key_of([unit.key for unit in units])
