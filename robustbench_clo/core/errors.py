"""The one error that users are meant to see."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral

SHAPE_ERRORS = RuntimeError, ValueError, AssertionError, IndexError, ZeroDivisionError
"""What torch's and timm's layers raise for an input of a size that they cannot take."""


class CloBenchError(ValueError):
    """Something the user can fix. The message names the cause and the fix."""


class NoGradients(CloBenchError):
    """An attack asked a model without gradients for them. A score-based search takes over its passes."""

    def __init__(self) -> None:
        super().__init__("The model gives no gradients.")


class WorkerLost(CloBenchError):
    def __init__(self) -> None:
        super().__init__("Another worker has stopped. If it gave no reason, run the same command again.")


def unknown_name(kind: str, name: str, known: Iterable[str], hint: str = "") -> CloBenchError:
    near = get_close_matches(name, list(known), n=3)
    suggestion = f" Did you mean {' or '.join(near)}?" if near else ""
    return CloBenchError(f"Unknown {kind} {name!r}.{suggestion} {hint or f'See `clo-bench list {kind}s`.'}")


@contextmanager
def explained(what_failed: str, fix: str = "") -> Iterator[None]:
    """Report a failure in foreign code (a user's file, a decoder, a download) as one message."""
    try:
        yield
    except CloBenchError:
        raise
    except Exception as error:
        raise failure(what_failed, error, fix) from error


@contextmanager
def errors_in(part: str) -> Iterator[None]:
    """Say which of several parts a user's mistake lies in."""
    try:
        yield
    except CloBenchError as error:
        raise CloBenchError(f"{part}: {error}") from error


def failure(what_failed: str, error: Exception, fix: str) -> CloBenchError:
    cause = " ".join(str(error).split())[:400].rstrip(".")
    return CloBenchError(f"{what_failed}: {type(error).__name__}: {cause}. {fix}".strip())


def whole_number(name: str, value: int | None, low: int, high: int = 2**63) -> int | None:
    if value is not None and not (isinstance(value, Integral) and low <= value <= high):
        allowed = f"from {low} to {high:,}" if high < 2**63 else f"of at least {low}"
        raise CloBenchError(f"--{name} {value!r} is out of range: give a whole number {allowed}.")
    return None if value is None else int(value)
