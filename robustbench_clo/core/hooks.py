"""Watches or changes the inputs and outputs of a network's layers during a forward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from torch import Tensor, nn

type Hook = Callable[..., Any]


class _PassEnded(BaseException):
    """Ends a pass early. It is not an `Exception`, so that a model which catches errors lets it through."""


@contextmanager
def hooked(layers: Iterable[nn.Module], *, before: Hook | None = None, after: Hook | None = None) -> Iterator[None]:
    """Inside the block, each layer calls `before(layer, inputs)` and `after(layer, inputs, output)`."""
    with ExitStack() as handles:
        for layer in layers:
            if before:
                handles.enter_context(layer.register_forward_pre_hook(before))
            if after:
                handles.enter_context(layer.register_forward_hook(after))
        yield


def run_until(layer: nn.Module, run: Callable[[], object], value: Literal["input", "output"]) -> Tensor:
    """Run a pass as far as a layer, and return that layer's input or output. No later layer runs."""
    found = []

    def stop(layer: nn.Module, inputs: tuple[Tensor, ...], *output: Tensor) -> None:
        found.append((output or inputs)[0])
        raise _PassEnded

    with hooked([layer], **{"before" if value == "input" else "after": stop}), suppress(_PassEnded):
        run()
    return found[0]
