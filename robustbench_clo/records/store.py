"""The results folder. Each file is written atomically, and is named by a hash of what it depends on."""

import json
import os
import re
import shutil
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from robustbench_clo.core.edits import to_bytes, to_unit
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import LOCK, key_of, write_whole
from robustbench_clo.data.images import as_png, picture_of, pixels_of
from robustbench_clo.records.descriptions import Description
from robustbench_clo.records.manifest import Manifest, Unit
from robustbench_clo.records.record import FORMAT_VERSION, REQUIRED, Record, RecordArrays, from_table, to_table

HASH = re.compile(r"[0-9a-f]+")


def same_logits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two models' logits agree up to rounding."""
    return first.shape == second.shape and bool(np.abs(first - second).max() <= 1e-4 * np.abs(first).max())


class Store:
    def __init__(self, root: str | os.PathLike[str] | None) -> None:
        """Without a root, the store uses a temporary folder that lasts as long as the store does."""
        self.root = Path(mkdtemp() if root is None else root).expanduser()
        if root is None:
            weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)

    def model_key(self, content: str, signature: Tensor) -> str:
        """The key of a model with this content hash and this signature, which is its logits on fixed images.

        The content hash misses what lies outside the weights and the layers' source, such as a constant that a factory
        imports. Logits catch that, but vary in their last bits, so they are compared with stored ones and not hashed.
        """
        key = content
        with self._writing():
            (self.root / "models").mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / "models" / LOCK):  # otherwise two runs could give two models one key
                while (stored := self.signature(key)) is not None:
                    if same_logits(stored, signature.numpy()):
                        return key
                    key = key_of(key)
                self.write_signature(key, signature.numpy())
        return key

    def write_signature(self, key: str, signature: NDArray[Any]) -> None:
        self._write(self._path("models", key, "json"), json.dumps(signature.tolist()).encode())

    def signature(self, key: str) -> NDArray[np.float64] | None:
        """The stored logits on fixed images of the model with this key, or None if there are none."""
        if not (path := self._path("models", key, "json")).exists():
            return None
        with explained(f"{path} is damaged", "Delete that file and run again: the records are kept."):
            return np.array(json.loads(path.read_bytes()), np.float64)

    def manifest_keys(self) -> list[str]:
        return sorted(path.stem for path in self.root.glob("evaluations/*.json") if HASH.fullmatch(path.stem))

    def read_manifest(self, key: str) -> Manifest:
        path = self.manifest_path(key)
        with explained(f"{path} is damaged", "Delete it and run the evaluation again: its records are kept."):
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise CloBenchError(f"{path} was written by a newer release. Upgrade robustbench-clo.")
            return Manifest.model_validate(content)

    def write_manifest(self, key: str, manifest: Manifest) -> None:
        self._write(self.manifest_path(key), manifest.model_dump_json().encode())

    def read_description(self, key: str) -> Description:
        """The description of an evaluation's model, which is empty unless a study or `--publish` has stored one."""
        if not (path := self._path("descriptions", key, "json")).exists():
            return Description()
        with explained(f"{path} is damaged", "Mend or delete it: the records are kept."):
            return Description.model_validate_json(path.read_bytes())

    def write_description(self, key: str, description: Description) -> None:
        content = description.model_dump_json(exclude_defaults=True, indent=1).encode()
        self._write(self._path("descriptions", key, "json"), content)

    def read_table(self, key: str, columns: Sequence[str] | None = None) -> pa.Table | None:
        """A unit's records as a table, or None if the unit is unfinished or its file is damaged."""
        path = self._records_path(key)
        with suppress(OSError, pa.ArrowException), pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(columns, use_threads=False) if set(file.schema_arrow.names) >= REQUIRED else None
        return None

    def read_records(self, key: str) -> list[Record] | None:
        return None if (table := self.read_table(key)) is None else from_table(table)

    def records(self, manifest: Manifest) -> Iterator[Record]:
        for unit in manifest.units:
            yield from self.unit_records(unit)

    def unit_records(self, unit: Unit) -> list[Record]:
        return from_table(self.unit_table(unit))

    def first_budget(self, manifest: Manifest, column: str) -> list[Any]:
        """One column of the records, with a value for each image."""
        return [
            value
            for unit in manifest.units
            for value in self.unit_table(unit, [column])[column].to_pylist()[: len(unit.indices)]
        ]

    def arrays(self, manifest: Manifest) -> Iterator[RecordArrays]:
        for unit in manifest.units:
            yield RecordArrays.of(self.unit_table(unit, RecordArrays.COLUMNS), len(manifest.budgets))

    def unit_table(self, unit: Unit, columns: Sequence[str] | None = None) -> pa.Table:
        if (table := self.read_table(unit.key, columns)) is None:
            raise CloBenchError(f"{self._records_path(unit.key)} is missing or damaged. Run the evaluation again.")
        return table

    def is_finished(self, manifest: Manifest) -> bool:
        return all(map(self.holds, manifest.units))

    def holds(self, unit: Unit) -> bool:
        return self._records_path(unit.key).exists()

    def write_records(self, key: str, records: Sequence[Record]) -> None:
        self._write_table(key, to_table(records))

    def write_compact(self, key: str, table: pa.Table) -> None:
        """Write a unit in as few bytes as Parquet allows, which takes longer."""
        encodings = {f"{name}_scores.list.element": "BYTE_STREAM_SPLIT" for name in ("clean", "attacked")}
        encodings["positions.list.element"] = "DELTA_BINARY_PACKED"
        leave_out = dict.fromkeys(("use_dictionary", "write_statistics", "store_schema"), False)
        self._write_table(key, table, column_encoding=encodings, compression_level=19, **leave_out)

    def _write_table(self, key: str, table: pa.Table, **options: Any) -> None:
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer, compression="zstd", write_page_checksum=True, **options)
        self._write(self._records_path(key), buffer.getvalue().to_pybytes())

    def patch_path(self, key: str) -> Path:
        return self.root / "patches" / f"{key}.png"

    def read_patch(self, key: str) -> Tensor | None:
        """A trained patch as an RGBA picture in [0, 1], or None if it is not trained yet or its file is damaged."""
        with suppress(OSError, SyntaxError), Image.open(self.patch_path(key)) as picture:
            return to_unit(pixels_of(picture.convert("RGBA")))
        return None

    def write_patch(self, key: str, picture: Tensor) -> None:
        self._write(self.patch_path(key), as_png(picture_of(to_bytes(picture).cpu())))

    def manifest_path(self, key: str) -> Path:
        return self.root / "evaluations" / f"{key}.json"

    def _records_path(self, key: str) -> Path:
        return self._path("records", key, "parquet")

    def _path(self, folder: str, key: str, suffix: str) -> Path:
        if not HASH.fullmatch(key):
            raise CloBenchError(f"A manifest in {self.root} names {key!r}, which is not a hash.")
        return self.root / folder / f"{key}.{suffix}"

    def _write(self, path: Path, content: bytes) -> None:
        with self._writing():
            write_whole(path, content)

    def _writing(self) -> AbstractContextManager[None]:
        return explained(f"Results cannot be written to {self.root}", "Free some space, or choose another --out.")
