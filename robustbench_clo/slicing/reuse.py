"""Lets a certified model's label, its smooth scores and its certificates share the passes over the clean images."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor

type _Results = defaultdict[object, list[tuple[Tensor, Any]]]
_kept: ContextVar[tuple[object, _Results] | None] = ContextVar("kept passes", default=None)


@contextmanager
def reusing_passes(certifier: object) -> Iterator[None]:
    """Inside the block, `once` keeps the results of this module's methods. It is not for use during a search."""
    outer = _kept.get()
    with _kept.set(outer if outer and outer[0] is certifier else (certifier, defaultdict(list))):
        yield


def once[T](method: Callable[[Tensor], T], images: Tensor) -> T:
    """Return `method(images)`, or inside `reusing_passes` its earlier result for an equal batch."""
    kept = _kept.get()
    if kept is None or kept[0] is not cast(Any, method).__self__ or images.requires_grad:
        return method(images)
    for earlier, result in kept[1][method]:
        if torch.equal(earlier, images):
            return cast(T, result)
    images = images.clone()
    kept[1][method].append((images, found := method(images)))
    return found
