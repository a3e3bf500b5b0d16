"""A study as its TOML file describes it, with each entry repeated for the values of the grid's axes that it names."""

import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidationError,
    create_model,
)

from robustbench_clo.core.errors import CloBenchError, explained, unknown_name
from robustbench_clo.core.options import Option, declared
from robustbench_clo.core.types import Budgets
from robustbench_clo.evaluation.options import AttackOptions, ModelOptions
from robustbench_clo.training.options import TrainingOptions

MAX_RUNS, MAX_SEEDS = 10_000, 100
AXIS = re.compile(r"\{(\w+)\}")
LENGTH_OPTIONS = {"steps", "epochs"}
"""An arm that sets either of these replaces both of the defaults' values."""
ARM_PREFIX = "arm:"
"""A transfer's source that starts with this names an arm of the study."""


class Strict(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True):
    pass


def _as_table(kind: Any, handler: GetCoreSchemaHandler) -> Any:
    """Have pydantic read an `Options` dataclass from a table, with each value as the command line would take it."""
    keys: dict[str, Any] = {}
    for parameter, option in declared(kind):
        text = {list[str]: str | list[str], Path: str}.get(option.text, option.text)
        text = text if option.low is None else Annotated[text, Field(ge=option.low, le=option.high)]
        keys[parameter.name] = (text, ...) if parameter.default is parameter.empty else (text | None, None)
    table: Any = create_model(kind.__name__, __base__=Strict, **keys)
    to_dataclass = AfterValidator(lambda read: kind(**{key: value for key, value in read if value is not None}))
    return handler(Annotated[table, to_dataclass])


AS_TABLE = GetPydanticSchema(_as_table)


@dataclass(kw_only=True)
class Arm(ModelOptions):
    """One model of a study, with its data and defenses. It is trained for each seed if it has `train`."""

    name: str
    dataset: str = field()
    train: Annotated[TrainingOptions | None, Option(text=Annotated[TrainingOptions, AS_TABLE])] = None


@dataclass(kw_only=True)
class EvaluationEntry(AttackOptions):
    """One [[evaluate]] table: an attack with its budgets, for all arms or for those in `arms`."""

    attack: str = field()
    budget: Annotated[Budgets, Option(text=list[str])] = field()
    name: str | None = None
    arms: list[str] | None = None

    @property
    def title(self) -> str:
        return self.name or self.attack + (f" from {self.source.removeprefix(ARM_PREFIX)}" if self.source else "")

    @property
    def source_arm(self) -> str | None:
        return self.source.removeprefix(ARM_PREFIX) if self.source and self.source.startswith(ARM_PREFIX) else None


class Contrast(Strict, frozen=True):
    """A weighted sum of arms, such as one arm minus another."""

    name: str
    weights: Annotated[dict[str, float], Field(min_length=2)]


class Study(Strict, frozen=True):
    title: str = ""
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] = 3
    arm: Annotated[list[Annotated[Arm, AS_TABLE]], Field(min_length=1)]
    evaluate: list[Annotated[EvaluationEntry, AS_TABLE]] = []
    contrast: list[Contrast] | None = None

    def seeds_of(self, arm: Arm) -> range:
        """The arm's training seeds. An arm that is not trained runs only once."""
        return range(self.seeds if arm.train else 1)

    def evaluations_of(self, arm: Arm) -> list[EvaluationEntry]:
        return [each for each in self.evaluate if each.arms is None or arm.name in each.arms]

    def needs_plateau(self, arm: Arm) -> bool:
        """Whether a verdict depends on the arm, so that its convergence must be tested."""
        return self.seeds > 1 and any(arm.name in contrast.weights for contrast in self.contrasts)

    def baseline_of(self, arm: Arm) -> Arm:
        """The first trained arm on the same data set."""
        return next((other for other in self.arm if other.train and other.dataset == arm.dataset), arm)

    @property
    def contrasts(self) -> list[Contrast]:
        """The contrasts that the study names, or by default each trained arm minus its baseline."""
        if self.contrast is not None:
            return self.contrast
        pairs = ((arm.name, self.baseline_of(arm).name) for arm in self.arm if arm.train)
        return [Contrast(name=f"{name} − {base}", weights={name: 1, base: -1}) for name, base in pairs if name != base]


def read_study(path: Path, settings: Mapping[str, Any]) -> Study:
    """Read a study from a TOML file. `settings` replace axes of its grid."""
    advice = "It must be TOML in UTF-8, with Windows paths in single quotes."
    with explained(f"The study {path} cannot be read", advice):
        content = tomllib.loads(path.read_text("utf-8-sig"))
    return study_of(content, settings)


def study_of(content: Mapping[str, Any], settings: Mapping[str, Any]) -> Study:
    """Expand and validate a study's tables. `settings` replace axes of its grid."""
    content = dict(content)
    grid, defaults = content.pop("grid", {}), content.pop("defaults", {})
    tables = {kind: content.get(kind, []) for kind in ("arm", "evaluate", "contrast") if kind in content}
    for kind, entries in tables.items():
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise CloBenchError(f"Write each {kind} of the study as a table under [[{kind}]], with double brackets.")
    if not isinstance(grid, dict) or not isinstance(defaults, dict):
        raise CloBenchError("Write the study's [grid] and [defaults] as tables, with single brackets.")
    for axis in settings.keys() - grid.keys():
        raise unknown_name("axis", axis, grid, f"The study's grid has: {', '.join(grid) or 'none'}.")
    axes = {axis: values if isinstance(values, list) else [values] for axis, values in (grid | dict(settings)).items()}
    tables["arm"] = [_merged(defaults, arm) for arm in tables.get("arm", [])]
    written = [entry for entries in tables.values() for entry in entries]
    _refuse_large(sum(math.prod(map(len, _axes_in(entry, axes).values())) for entry in written))
    content |= {kind: [one for entry in entries for one in _expanded(entry, axes)] for kind, entries in tables.items()}
    try:
        study = Study.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"][:4])
        problem = (
            "there is no such key" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        )
        raise CloBenchError(f"In the study, {where}: {problem.rstrip('.')}. See docs/studies.md.") from error
    _refuse_large(sum(len(study.seeds_of(arm)) for arm in study.arm) * max(1, len(study.evaluate)))
    _check_names(study)
    return study


def _refuse_large(runs: int) -> None:
    if runs > MAX_RUNS:
        raise CloBenchError(f"The study has {runs:,} runs or more, and the limit is {MAX_RUNS:,}. Split it.")


def _merged(defaults: dict[str, Any], arm: dict[str, Any]) -> dict[str, Any]:
    """Apply the defaults to an arm. An arm with `train = false` is not trained, even if the defaults have `train`."""
    merged = defaults | arm
    if isinstance(defaults.get("train"), dict) and isinstance(arm.get("train"), dict):
        replaced = LENGTH_OPTIONS if arm["train"].keys() & LENGTH_OPTIONS else ()
        merged["train"] = {key: value for key, value in defaults["train"].items() if key not in replaced} | arm["train"]
    if isinstance(merged.get("train"), bool):
        merged["train"] = (defaults.get("train") or {}) if merged["train"] else None
    return merged


def _axes_in(entry: dict[str, Any], axes: dict[str, list[Any]]) -> dict[str, list[Any]]:
    named = dict.fromkeys(AXIS.findall(json.dumps(entry, default=str)))
    for axis in named:
        if axis not in axes:
            raise unknown_name("axis", axis, axes, "Give it values under [grid].")
        if not axes[axis]:
            raise CloBenchError(f"The study's axis {axis} has no values. Give it one with --set {axis}=VALUE.")
    return {axis: axes[axis] for axis in named}


def _expanded(entry: dict[str, Any], axes: dict[str, list[Any]]) -> Iterator[Any]:
    named = _axes_in(entry, axes)
    for values in product(*named.values()):
        yield _filled(entry, dict(zip(named, values, strict=True)))


def _filled(value: Any, point: dict[str, Any]) -> Any:
    """Replace each `{axis}` in a value. A text that is nothing but `{axis}` takes the type of the axis's value."""
    if isinstance(value, dict):
        return {str(_filled(key, point)): _filled(item, point) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, point) for item in value]
    if not isinstance(value, str):
        return value
    whole = AXIS.fullmatch(value)
    return point[whole[1]] if whole else AXIS.sub(lambda axis: str(point[axis[1]]), value)


def _check_names(study: Study) -> None:
    names = [arm.name for arm in study.arm]
    for kind, titles in (("arms", names), ("contrasts", [each.name for each in study.contrasts])):
        for title, count in Counter(titles).items():
            if count > 1:
                raise CloBenchError(f"{count} {kind} are named {title!r}. Put each axis that they use in their name.")
    named = [name for contrast in study.contrasts for name in contrast.weights]
    for evaluation in study.evaluate:
        named += evaluation.arms or []
        named += filter(None, [evaluation.source_arm])
    for name in set(named) - set(names):
        raise unknown_name("arm", name, names, "Check the study's contrasts, sources and lists of arms.")
    untrained = {arm.name for arm in study.arm if not arm.train}
    for contrast in study.contrasts:
        for name in untrained & contrast.weights.keys():
            raise CloBenchError(f"The contrast {contrast.name!r} is taken over training seeds, and {name!r} has none.")
