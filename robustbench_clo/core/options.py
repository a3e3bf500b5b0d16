"""Declares a command's options once, as a dataclass from which the API, the command line and study files take them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, get_args, get_origin

from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.types import Progress


@dataclass(frozen=True)
class Option:
    """Annotates a field of an `Options` dataclass."""

    help: str = ""
    text: Any = ...
    """Its type on the command line and in files, if Python takes more. With None, only Python takes the option."""
    default: str = ""
    """Describes the default where the value does not."""
    in_python: str = ""
    """A sentence on what else Python takes."""
    low: float | None = None
    high: float = 2**63
    flags: tuple[str, ...] = ()


class Options:
    def __post_init__(self) -> None:
        for parameter, option in declared(type(self)):
            name, value = parameter.name, getattr(self, parameter.name)
            if isinstance(option.low, int):
                setattr(self, name, whole_number(name, value, option.low, int(option.high)))
            elif option.low is not None and value is not None and not option.low <= value <= option.high:
                raise CloBenchError(
                    f"--{name} {value} is out of range: give a share from {option.low:g} to {option.high:g}."
                )

    def given(self, kind: type[Options]) -> dict[str, Any]:
        """Those of its values that `kind` declares and that are not None."""
        return {each.name: value for each, _ in declared(kind) if (value := getattr(self, each.name)) is not None}


def declared(kind: Any) -> list[tuple[Parameter, Option]]:
    """The parameters of an `Options` dataclass with their plain types, each with its description."""
    found = []
    for parameter in signature(kind).parameters.values():
        is_described = get_origin(parameter.annotation) is Annotated
        plain, option = get_args(parameter.annotation) if is_described else (parameter.annotation, Option())
        found.append(
            (parameter.replace(annotation=plain), replace(option, text=plain) if option.text is ... else option)
        )
    return found


def takes[**P, T, R](kind: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Give a function of one `Options` value the parameters of that dataclass, and list them in its docstring."""

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @wraps(function, ("__module__", "__name__", "__qualname__"))
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(kind(*args, **kwargs))

        lines = "".join(
            f"    {each.name}: {option.help} {option.in_python}".rstrip()
            + f" The default is {option.default}." * bool(option.default)
            + "\n"
            for each, option in declared(kind)
        )
        call.__doc__ = str(function.__doc__).replace("Returns:", f"Args:\n{lines}\nReturns:")
        call.__signature__ = signature(function).replace(parameters=[each for each, _ in declared(kind)])  # type: ignore[attr-defined]
        return call

    return decorate


DATASET_HELP = "A known name, a folder of class folders or parquet files, or a CSV."
Dataset = Annotated[Any, Option(DATASET_HELP, str, in_python="It may also be a pair (images, labels) or a Dataset.")]
Device = Annotated[str | None, Option("cpu, cuda or cuda:N.", default="cuda if present")]
Reporter = Annotated[Progress, Option("Is called with the current step and the share of it that is done.", None)]
