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
    """Describes one field of an `Options` dataclass, as in `Annotated[int, Option("The seed.", low=0)]`."""

    help: str = ""
    text: Any = ...
    """The type on the command line and in files, if it differs from Python's. None keeps the option to Python."""
    default: str = ""
    """The default in words, where the default value alone would not explain it."""
    in_python: str = ""
    """A sentence for the docstring on the further values that the Python API accepts."""
    low: float | None = None
    """The smallest value allowed. If it is an int, the option must be a whole number."""
    high: float = 2**63
    flags: tuple[str, ...] = ()

    @property
    def docstring(self) -> str:
        text = f"{self.help} {self.in_python}".rstrip()
        return f"{text} The default is {self.default}." if self.default else text


class Options:
    """The base of the dataclasses that hold a command's options. It checks that numbers lie in their ranges."""

    def __post_init__(self) -> None:
        for parameter, option in declared(type(self)):
            name, value = parameter.name, getattr(self, parameter.name)
            if isinstance(option.low, int):
                setattr(self, name, whole_number(name, value, option.low, int(option.high)))
            elif option.low is not None and value is not None and not option.low <= value <= option.high:
                allowed = f"from {option.low:g} to {option.high:g}"
                raise CloBenchError(f"--{name} {value} is out of range: give a share {allowed}.")

    def given(self, kind: type[Options]) -> dict[str, Any]:
        """Return the values of the options that `kind` also declares, leaving out those that are None."""
        return {each.name: value for each, _ in declared(kind) if (value := getattr(self, each.name)) is not None}


def declared(kind: Any) -> list[tuple[Parameter, Option]]:
    """List the parameters of an `Options` dataclass, each without `Annotated` and paired with its `Option`."""
    found = []
    for parameter in signature(kind).parameters.values():
        is_described = get_origin(parameter.annotation) is Annotated
        plain, option = get_args(parameter.annotation) if is_described else (parameter.annotation, Option())
        option = replace(option, text=plain) if option.text is ... else option
        found.append((parameter.replace(annotation=plain), option))
    return found


def takes[**P, T, R](kind: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Let a function of one `Options` value take that dataclass's fields instead, and list them in its docstring."""

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @wraps(function, ("__module__", "__name__", "__qualname__"))
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(kind(*args, **kwargs))

        lines = "".join(f"    {each.name}: {option.docstring}\n" for each, option in declared(kind))
        call.__doc__ = str(function.__doc__).replace("Returns:", f"Args:\n{lines}\nReturns:")
        parameters = [each for each, _ in declared(kind)]
        call.__signature__ = signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        return call

    return decorate


DATASET_HELP = "A known name, a folder of class folders or parquet files, a label list such as a CSV, or an .npz file."
Dataset = Annotated[Any, Option(DATASET_HELP, str, in_python="It may also be a pair (images, labels) or a Dataset.")]
Device = Annotated[str | None, Option("cpu, cuda or cuda:N.", default="cuda if present")]
Reporter = Annotated[Progress, Option("Is called with the current step and the share of it that is done.", None)]
