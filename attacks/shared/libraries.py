"""What the attacks of foolbox and ART share: a model that counts its passes, and checks of their options."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version as installed
from typing import Any

from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError, explained, unknown_name
from robustbench_clo.search.arena import Arena


class _OutOfPasses(BaseException):
    """Ends a library's loop, which has no limit on queries. It is no Exception, so the library cannot catch it."""


class _Counted(nn.Module):
    def __init__(self, arena: Arena, rows: Tensor) -> None:
        super().__init__()
        self._arena, self._rows = arena, rows

    def forward(self, images: Tensor) -> Tensor:
        if not self._arena.remaining()[self._rows].any():
            raise _OutOfPasses
        return self._arena.forward(self._rows.expand(len(images)), images)


@contextmanager
def counted(arena: Arena, rows: Tensor, what: str) -> Iterator[nn.Module]:
    """Yield a model whose passes the arena counts, and end the block when they run out.

    The model takes one image for each of `rows`, in their order, or any number of images if there is a single row. The
    arena tries each of them as an edit, so the library's result is not needed.
    """
    with suppress(_OutOfPasses), explained(f"{what} failed", "Check its options."):
        yield _Counted(arena, rows).eval()


def version_with(ours: int, package: str) -> int:
    """Combine our wrapper's version and the library's into one number, which changes if either does."""
    major, minor, micro = (*map(int, re.findall(r"\d+", installed(package))), 0, 0)[:3]
    return ((ours * 100 + major) * 100 + minor) * 100 + micro


def choose(library: str, name: str, known: Collection[str]) -> str:
    """The known attack of this name, in any case and with or without the ending `Attack` or `PyTorch`."""

    def plain(text: str) -> str:
        return text.lower().removesuffix("pytorch").removesuffix("attack")

    for candidate in known:
        if plain(candidate) == plain(name):
            return candidate
    raise unknown_name("attack", name, known, f"The localized attacks of {library} are: {', '.join(known)}.")


def check_options(factory: Callable[..., Any], options: Mapping[str, Any], ours: Collection[str] = ()) -> None:
    """Refuse options that `factory` lacks, invalid numbers, and the parameters in `ours`, which the wrapper sets."""
    known = {name: each.default for name, each in inspect.signature(factory).parameters.items() if name not in ours}
    for option, value in options.items():
        if option in ours:
            raise CloBenchError(f"{factory.__name__}'s {option} follows from the model, --budget and --target.")
        if option not in known:
            raise unknown_name("option", option, known, f"{factory.__name__} takes: {', '.join(known)}.")
        least = int(option in ("steps", "max_iter", "batch_size"))
        kind = type(known[option])
        if kind in (int, float) and not (isinstance(value, kind | int) and value >= least):
            expected = f"a {'whole number' if kind is int else 'number'} of at least {least}"
            raise CloBenchError(f"Option {option}={value!r} of {factory.__name__} must be {expected}.")
