"""Reads a checkpoint's tensors and plain values. No class or function that the file names is ever called."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch.serialization import MAGIC_NUMBER, get_unsafe_globals_in_checkpoint, safe_globals

from robustbench_clo.core.errors import CloBenchError, explained


def read_checkpoint(file: Path) -> Any:
    """Return the content of a safetensors file, or of a file from `torch.save`."""
    with explained(f"{file} cannot be read", "Give a .safetensors file, or a state dict from torch.save."):
        if file.suffix.lower() == ".safetensors":
            with safe_open(file, "pt") as content:
                return {"metadata": content.metadata(), **{name: content.get_tensor(name) for name in content.keys()}}  # noqa: SIM118
        _refuse_retired_format(file)
        with safe_globals([(_stand_in(name), name) for name in get_unsafe_globals_in_checkpoint(file)]):
            return torch.load(file, "cpu", weights_only=True)


def _refuse_retired_format(checkpoint: Path) -> None:
    with checkpoint.open("rb") as file:
        start = file.read(32)
    if MAGIC_NUMBER.to_bytes(10, "little") in start:
        raise CloBenchError(
            f"{checkpoint} has the format from before torch 1.6, which torch can only read by running code in it. "
            "If you trust the file, save it again with "
            "torch.save(torch.load(OLD, map_location='cpu', weights_only=False), NEW)."
        )


def _stand_in(name: str) -> Any:
    """What is called in place of a class or function that torch does not know to be safe."""
    of_numpy = {"dtype": _Dtype, "scalar": _scalar, "_reconstruct": _Array}
    return of_numpy.get(name.rpartition(".")[2], _Object) if name.startswith("numpy.") else _Object


class _Object:
    """Becomes an OrderedDict, the one type that torch's loader gives both items and attributes."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _Dtype:
    """Stands in for numpy's types, since an array of objects can point anywhere in memory. Only floats are read."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: Any) -> None:
        pass

    def floats(self, content: bytes) -> list[float]:
        return list(np.frombuffer(content, self.code)) if self.code in ("f2", "f4", "f8") else []


def _scalar(dtype: _Dtype, content: bytes) -> float | None:
    return next(iter(dtype.floats(content)), None)


class _Array(list[float]):
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, _, content = state
        self.extend(dtype.floats(content) if np.prod(shape) <= 3 else [])  # only a mean or a std is of use
