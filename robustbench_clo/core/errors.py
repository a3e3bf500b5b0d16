"""The errors that users are meant to see, and helpers that word them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral


class CloBenchError(ValueError):
    """A problem that the user can fix. The message names the cause and the fix.

    Example:
        >>> import robustbench_clo as clo
        >>> try:
        ...     clo.Prosis(output="4d")
        ... except clo.CloBenchError as error:
        ...     print(error)
        PROSIS takes output 2d or 3d and order star or chain, not '4d' and 'star'.
    """


class NoGradients(CloBenchError):
    """An attack asked a model without gradients for them. A score-based search takes over its passes."""

    def __init__(self) -> None:
        super().__init__("The model gives no gradients.")


class WorkerLost(CloBenchError):
    def __init__(self) -> None:
        super().__init__("Another worker has stopped. If it gave no reason, run the same command again.")


def unknown_name(kind: str, name: str, known: Iterable[str], hint: str = "") -> CloBenchError:
    """Make the error for a name that is not among those `known`, and suggest similar ones."""
    near = get_close_matches(name, list(known), n=3)
    suggestion = f" Did you mean {' or '.join(near)}?" if near else ""
    return CloBenchError(f"Unknown {kind} {name!r}.{suggestion} {hint or f'See `clo-bench list {kind}s`.'}")


@contextmanager
def explained(what_failed: str, fix: str = "") -> Iterator[None]:
    """Report a failure in code that is not ours (a user's file, a decoder, a download) as one `CloBenchError`."""
    try:
        yield
    except CloBenchError:
        raise
    except Exception as error:
        raise failure(what_failed, error, fix) from error


@contextmanager
def errors_in(part: str) -> Iterator[None]:
    """Prefix the message of any `CloBenchError` in the block with the name of the part that it concerns."""
    try:
        yield
    except CloBenchError as error:
        raise CloBenchError(f"{part}: {error}") from error


def failure(what_failed: str, error: Exception, fix: str) -> CloBenchError:
    """Make an error that says what failed, quotes the cause on one line, and gives the fix."""
    cause = " ".join(str(error).split())[:400].rstrip(".")
    return CloBenchError(f"{what_failed}: {type(error).__name__}: {cause}. {fix}".strip())


def whole_number(name: str, value: int | None, low: int, high: int = 2**63) -> int | None:
    """Check that the option `name` is None or an integer from `low` to `high`, and return it."""
    if value is not None and not (isinstance(value, Integral) and low <= value <= high):
        allowed = f"from {low} to {high:,}" if high < 2**63 else f"of at least {low}"
        raise CloBenchError(f"--{name} {value!r} is out of range: give a whole number {allowed}.")
    return None if value is None else int(value)
