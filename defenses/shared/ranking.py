"""The options that PROSIS-2D and PROSIS-3D share."""

from dataclasses import dataclass, fields
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from robustbench_clo.slicing.prosis import Prosis


@dataclass(frozen=True)
class Ranking:
    patch: Annotated[int, Field(ge=1)] | None = None
    measure: str = "mi"
    order: Literal["star", "chain"] = "star"
    reverse: bool = False
    reference: Annotated[int, Field(ge=0)] | None = None
    bins: Annotated[int, Field(ge=2, le=256)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    output: ClassVar[Literal["2d", "3d"]]

    def __post_init__(self) -> None:
        self.prosis()  # so that a misspelt measure fails before any work

    def prosis(self) -> Prosis:
        return Prosis(output=self.output, **{option.name: getattr(self, option.name) for option in fields(Ranking)})
