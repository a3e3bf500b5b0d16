"""Caches slices' logits during a search. Slices are looked up by content, so the cache works behind any filter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from robustbench_clo.core.edits import Edits

MAX_SLICES, MAX_SCORES = 2**18, 2**24
"""A table that holds more slices or more logits than this is emptied."""

Run = Callable[[Tensor], Tensor]


class SliceCache:
    """The cache of one search. Inside `active`, a sliced classifier finds it as `SliceCache.current()`."""

    _current: ContextVar[SliceCache | None] = ContextVar("slice_cache", default=None)

    def __init__(self) -> None:
        self._tables: dict[Run, _Table] = {}
        self._focus: tuple[Tensor, Edits] | None = None

    @classmethod
    def current(cls) -> SliceCache | None:
        return cls._current.get()

    @contextmanager
    def active(self, focus: tuple[Tensor, Edits] | None = None) -> Iterator[None]:
        """Make this the current cache. `focus` is a batch and its edits, if only their pixels need gradients."""
        self._focus = focus
        with self._current.set(self):
            yield

    def wanted(self, images: Tensor) -> Tensor | None:
        """Return a mask, shaped like the images, of the pixels that need gradients, or None if all of them may.

        That is so without a focus, and also if an earlier defense has changed the images, as it may have moved pixels.
        """
        if self._focus is None or not torch.equal(self._focus[0], images):
            return None
        marks = Edits(self._focus[1].positions, torch.ones_like(self._focus[1].colors))
        return marks.paint(torch.zeros_like(images), torch.arange(len(images)))

    @torch.no_grad()
    def logits(self, run: Run, slices: Tensor) -> Tensor:
        """Return `run(slices)`, running only the slices that are new. `run` must treat each slice independently."""
        table = self._tables.get(run)
        if table is None or len(table.rows) > min(MAX_SLICES, MAX_SCORES // table.logits.shape[1]):
            table = self._tables[run] = _Table()
        return table.logits_of(run, slices)


class _Table:
    def __init__(self) -> None:
        self.rows: dict[int, int] = {}
        self.logits = torch.empty(0, 1)

    def logits_of(self, run: Run, slices: Tensor) -> Tensor:
        bits = slices.permute(0, 2, 3, 1).flatten(1).float().contiguous().view(torch.int32)
        keys = (bits * _multipliers(bits.shape[1], bits.device)).sum(1).tolist()
        rows, known = self.rows, len(self.rows)
        if new := {key: at for at, key in enumerate(keys) if key not in rows}:
            logits = run(slices[list(new.values())])
            if known + len(new) > len(self.logits):
                self.logits, old = logits.new_empty(2 * (known + len(new)), logits.shape[1]), self.logits
                self.logits[:known] = old[:known]
            self.logits[known : known + len(new)] = logits
            rows.update(zip(new, range(known, known + len(new)), strict=True))
        return self.logits[torch.tensor([rows[key] for key in keys], device=slices.device)]


@cache
def _multipliers(count: int, device: torch.device) -> Tensor:
    """Make the fixed odd multipliers of a 64-bit hash.

    A collision could only mislead the search, since the verifier and the certificate use no hash.
    """
    return (torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0)) * 2 + 1).to(device)
