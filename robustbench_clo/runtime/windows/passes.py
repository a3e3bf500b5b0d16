"""Runs a model on base images and, beside them, on the windows of their variants."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.runtime.windows.geometry import Geometry, Span
from robustbench_clo.runtime.windows.maps import Cache, Run, Variants, Windowed, maps_in, tensors_in
from robustbench_clo.runtime.windows.rules import variants_after

QUERIES = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point"}
"""These ask about a tensor, and compute nothing."""
VIEWS = {"permute", "transpose", "view", "reshape", "flatten", "dropout", "contiguous", "float"}
ACTIVATION_WORK = 20
"""Writing one activation takes about as long as this many multiplications."""


class WindowedPass:
    """One batch of base images. Each has the same number of variants, which differ from it in one square."""

    def __init__(self, engine: Engine, images: Tensor, corners: Tensor, side: int, spread: float, reused: bool) -> None:
        """`corners` [variants, images, 2] and `spread` are as in `Geometry`. With an infinite spread, all is exact.

        If the pass is `reused`, it caches what the windows need, so that the base images run only the first time.
        """
        self._engine, self._images, self._side = engine, images, side
        self._run = Run(Geometry(corners.to(engine.device), side, spread), Cache(reused), _apply)
        self.base_logits = torch.empty(0)

    def logits(self, contents: Tensor) -> Tensor:
        """Differentiable logits [variants, images, classes] with the squares [variants, images, 3, side, side]."""
        self._run.cache.rewind()
        is_first = not self._run.cache.is_replaying
        rows, columns = (Span(length, (self._side - 1) / 2) for length in self._images.shape[2:])
        values = contents.flatten(0, 1).to(self._engine.device).clone(memory_format=torch.channels_last)
        output = self._engine.eager(Windowed.of(self._images.clone(), Variants(self._run, values, (rows, columns))))
        if not isinstance(output, Windowed):
            raise CloBenchError("The model's output does not follow from operations that windows can repeat.")
        if is_first:
            self.base_logits = output.data.to(contents.device)
        return output.variants.values.reshape(*contents.shape[:2], -1).to(contents.device)

    @property
    def cost(self) -> float:
        """The work of one variant, as a share of a whole pass. It is known after the first run."""
        return self._run.window_work / self._run.geometry.variants / max(1, self._run.base_work)


def _apply(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name in QUERIES:
        return func(*args, **kwargs)
    run, variants = maps_in(args, kwargs)[0].variants.run, variants_after(name, func, args, kwargs)
    if run.cache.is_replaying:
        is_single, placeholders = run.cache.next()
        results = [make(args) for make in placeholders]
    else:
        with torch.no_grad():
            returned = func(*args, **kwargs)  # last, since it may overwrite the base that the rule reads
        is_single, results = isinstance(returned, Tensor), tensors_in([returned], {})
        for result, each in zip(results, variants, strict=True):
            _count_work(name, args, result, each)
        run.cache.get(lambda: (is_single, [_placeholder(result, args) for result in results]))
    maps = tuple(map(Windowed.of, results, variants, strict=True))
    return maps[0] if is_single else maps


def _placeholder(result: Tensor, args: Sequence[Any]) -> Callable[[Sequence[Any]], Tensor]:
    """In a replay nothing reads the base's values, so a result needs only its shape, or its identity if in place."""
    if args and result is args[0]:
        return lambda args: args[0]
    empty = partial(torch.empty_strided, result.shape, result.stride(), dtype=result.dtype, device=result.device)
    return lambda args: empty()


def _count_work(name: str, args: Sequence[Any], result: Tensor, variants: Variants) -> None:
    products = math.prod(args[1].shape[1:]) if name in ("conv2d", "linear") else 0
    work = 0 if name in VIEWS else products + ACTIVATION_WORK
    variants.run.base_work += work * result.numel()
    variants.run.window_work += work * variants.values.numel()
