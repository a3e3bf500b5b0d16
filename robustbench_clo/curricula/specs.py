"""Parses a curriculum's text, such as `mi:scope=dataset`, and builds its sampler."""

import re
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from robustbench_clo.core.types import Progress
from robustbench_clo.curricula.samplers import GROWTH, START, WINDOW, Curriculum, DeepCLO, Paced, Scope, Shuffled
from robustbench_clo.hardness.images import INCEPTION, image_hardness
from robustbench_clo.measures.names import IMAGE_MEASURES, MEASURES, measure_named
from robustbench_clo.plugins.options import typed_options

CONTROLS = dict.fromkeys(("none", "vanilla", "random"), "")
STAGES = 35
"""The default number of pacing intervals in a run. The `hardness` recipe has as many: 3,500 steps, 100 in each."""


@dataclass(frozen=True)
class Ordering:
    """The options of a Deep-CLO curriculum. The last four set its fitness tests."""

    order: Literal["star", "chain"] = "star"
    scope: Scope = "window"
    window: Annotated[int, Field(ge=1)] = WINDOW
    reverse: bool = False
    bins: Annotated[int, Field(ge=2, le=256)] | None = None
    checks: Annotated[int, Field(ge=0, le=100)] = 3
    span: Annotated[int, Field(ge=1)] | None = None
    tolerance: Annotated[float, Field(gt=-1)] = 0.05
    backups: str = "entropy+ssim"


@dataclass(frozen=True)
class Pacing:
    """The options of a paced curriculum. `features` names the network whose activations give the hardness."""

    reverse: bool = False
    start: Annotated[float, Field(gt=0, le=1)] = START
    growth: Annotated[float, Field(gt=1)] = GROWTH
    every: Annotated[int, Field(ge=1)] | None = None
    features: str = INCEPTION


@dataclass(frozen=True)
class NoOptions:
    """Plain shuffling takes no options."""


@dataclass(frozen=True)
class CurriculumSpec:
    """A parsed --curriculum: the name of a measure or control, and its options."""

    name: str
    options: Ordering | Pacing | NoOptions

    @classmethod
    def parse(cls, text: str | None) -> CurriculumSpec:
        name, _, rest = [*re.split(r"([:,])", text or "none", maxsplit=1), "", ""][:3]
        name = measure_named(name, MEASURES | CONTROLS).replace("vanilla", "none")
        kind: Any = NoOptions if name == "none" else Ordering if name in IMAGE_MEASURES else Pacing
        spec = cls(name, kind(**typed_options(name, kind, rest)))
        spec.backups()  # so that a misspelt backup fails before training starts
        return spec

    def backups(self) -> list[CurriculumSpec]:
        """Return the curricula that the controller tries in turn if this one fails a fitness test."""
        if not isinstance(self.options, Ordering):
            return []
        names = [measure_named(name, IMAGE_MEASURES) for name in self.options.backups.split("+") if name]
        return [replace(self, name=name) for name in dict.fromkeys(names) if name != self.name]

    def stored(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self.options)}

    def sampler(
        self, images: Tensor, labels: Tensor, batch_size: int, steps: int, seed: int, device: str, progress: Progress
    ) -> Curriculum:
        """Build the batch sampler for a run of `steps` steps."""
        match self.options:
            case Ordering(order, scope, window, reverse, bins):
                options: Any = {"scope": scope, "window": window, "reverse": reverse, "bins": bins}
                return DeepCLO(images, self.name, batch_size, seed, chain=order == "chain", **options)
            case Pacing(reverse, start, growth, every, features):
                every, values = every or max(1, round(steps / STAGES)), None
                if self.name != "random":
                    report = partial(progress, "Measuring images")
                    values = image_hardness(self.name, images, labels, features, device, report)
                return Paced(values, labels, batch_size, seed, start=start, growth=growth, every=every, reverse=reverse)
        return Shuffled(len(labels), batch_size, seed)
