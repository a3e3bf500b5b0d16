"""The record of one attack on one image at one budget, and its forms as a Parquet table and as arrays."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_clo.core.edits import Edits, to_bytes, to_unit

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    """What one attack did to one image at one budget."""

    index: int
    """The image's row in its data set."""
    image: str
    label: int
    budget: str
    clean_scores: NDArray[np.float32]
    attacked_scores: NDArray[np.float32]
    """The verifier's logits under the edit below: the successful one, or else the best that was tried."""
    positions: list[int]
    """The position of each edited pixel, as `y * width + x`."""
    colors: list[int]
    """The red, green and blue values, from 0 to 255, of each edited pixel in turn."""
    passes: int
    """The passes spent at this budget."""
    found_at: int | None
    """The passes spent at this budget until the image broke: 0 if a smaller budget broke it, and None if none did."""
    late_gain: float
    """How far the margin fell during the second half of the allowed passes."""
    seconds: float
    """The image's share, by passes, of the time that its work unit took at this budget."""
    stage: str = ""
    """The stage of a cascade that broke the image at this budget."""
    certified: bool | None = None
    """Whether the label is proven to withstand this budget. None if the model has no certificate."""
    target: int | None = None
    """The class that the attack aimed at."""

    def paint(self, image: Tensor) -> Tensor:
        """The clean image [3, height, width], uint8 or in [0, 1], with this record's edit."""
        as_bytes = image.dtype == torch.uint8
        painted = edits_of([self]).paint((to_unit(image) if as_bytes else image.float())[None], torch.tensor([0]))[0]
        return to_bytes(painted) if as_bytes else painted

    @property
    def clean_correct(self) -> bool:
        return bool(_all_predict(self.label, self.clean_scores))

    @property
    def robust(self) -> bool:
        return bool(_all_predict(self.label, self.clean_scores, self.attacked_scores))

    @property
    def broken(self) -> bool:
        return self.clean_correct and not self.robust


SCHEMA = pa.schema(
    {
        "index": pa.int64(),
        "image": pa.string(),
        "label": pa.int64(),
        "budget": pa.string(),
        "clean_scores": pa.list_(pa.float32()),
        "attacked_scores": pa.list_(pa.float32()),
        "positions": pa.list_(pa.int32()),
        "colors": pa.list_(pa.uint8()),
        "passes": pa.int64(),
        "found_at": pa.int64(),
        "late_gain": pa.float64(),
        "seconds": pa.float64(),
        "stage": pa.string(),
        "certified": pa.bool_(),
        "target": pa.int64(),
    },
    metadata={"format_version": str(FORMAT_VERSION)},
)
REQUIRED = {field.name for field in fields(Record) if field.default is MISSING}
"""The columns that every file has. Older files may lack the others."""


def to_table(records: Sequence[Record]) -> pa.Table:
    return pa.table({name: [getattr(record, name) for record in records] for name in SCHEMA.names}, SCHEMA)


def from_table(table: pa.Table) -> list[Record]:
    names = [field.name for field in fields(Record) if field.name in table.column_names]
    columns = [table[name].to_numpy() if name.endswith("_scores") else table[name].to_pylist() for name in names]
    return [Record(*values) for values in zip(*columns, strict=True)]


@dataclass(frozen=True)
class RecordArrays:
    """The columns of one unit's records that scoring needs, as arrays [budgets, images, ...]."""

    COLUMNS: ClassVar = tuple(name for name in SCHEMA.names if name not in ("image", "budget", "colors"))

    index: NDArray[np.int64]
    label: NDArray[np.int64]
    clean_scores: NDArray[np.float32]
    attacked_scores: NDArray[np.float32]
    passes: NDArray[np.int64]
    found_at: NDArray[np.float64]
    """It is NaN if the image did not break."""
    late_gain: NDArray[np.float64]
    seconds: NDArray[np.float64]
    stage: NDArray[np.object_]
    certified: NDArray[np.object_]
    target: NDArray[Any]
    positions: pa.ListArray
    pixels: NDArray[np.int64]
    """The number of pixels in each edit."""

    @classmethod
    def of(cls, table: pa.Table, budgets: int) -> RecordArrays:
        shape, present = (budgets, len(table) // budgets), table.column_names

        def column(name: str) -> Any:
            if name not in present:
                return np.full(shape, getattr(Record, name), object)
            values = table[name].combine_chunks()
            if name == "positions":
                return values
            if name.endswith("_scores"):
                return values.flatten().to_numpy().reshape(*shape, -1)
            return values.to_numpy(zero_copy_only=False).reshape(shape)

        columns = {name: column(name) for name in cls.COLUMNS}
        return cls(**columns, pixels=columns["positions"].value_lengths().to_numpy().astype(np.int64).reshape(shape))

    def extents(self, width: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each edit, the number of its pixels and the side of the smallest square around them."""
        pixels = self.pixels.ravel()
        sides, starts = np.zeros_like(pixels), (pixels.cumsum() - pixels)[pixels > 0]
        places = np.stack(np.divmod(self.positions.flatten().to_numpy(), width))
        if len(starts):
            spans = np.maximum.reduceat(places, starts, 1) - np.minimum.reduceat(places, starts, 1)
            sides[pixels > 0] = spans.max(0) + 1
        return self.pixels, sides.reshape(self.label.shape)

    def targets(self, stated: int | str | None) -> Any:
        """The targets under the one that the manifest states. Files from before 0.7.0 lack the column."""
        return self.target if isinstance(stated, str) else stated

    @cached_property
    def clean_correct(self) -> Any:
        return _all_predict(self.label, self.clean_scores)

    @cached_property
    def robust(self) -> Any:
        return _all_predict(self.label, self.clean_scores, self.attacked_scores)


def edits_of(records: Sequence[Record]) -> Edits:
    """The records' edits as one batch."""
    edits = Edits.empty(len(records), max(len(record.positions) for record in records))
    for row, record in enumerate(records):
        used = len(record.positions)
        edits.positions[row, :used] = torch.tensor(record.positions)
        edits.colors[row, :used] = to_unit(torch.tensor(record.colors).view(used, 3))
    return edits


def _all_predict(label: Any, *scores: NDArray[np.float32]) -> Any:
    """Whether the label is the top class in every one of the score arrays."""
    return reduce(np.logical_and, (each.argmax(-1) == label for each in scores))
