"""Hashes for keys and seeds, atomic writes, and a disk cache of tensors that can be computed again."""

import hashlib
import io
import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robustbench_clo.core.errors import explained

LOCK = ".clo-bench.lock"


def key_of(*parts: object) -> str:
    """Hash values that JSON can hold, or pydantic models, to a short hexadecimal key."""
    text = json.dumps(parts, sort_keys=True, default=methodcaller("model_dump", mode="json"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def seed_of(*parts: object) -> int:
    """Derive a random seed from the same kinds of values as `key_of` takes."""
    return int(key_of(*parts)[:15], 16)


def digest_of(values: Tensor) -> str:
    """Hash a tensor's content and shape."""
    return key_of(hashlib.sha256(values.cpu().contiguous().numpy().data).hexdigest(), list(values.shape))


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
    """Write a file atomically. With `durable`, its content is on the disk before the file appears."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Remove the temporary files that a killed `write_whole` left. No other process may be writing to the folder."""
    for draft in folder.glob(f".{'[0-9a-f]' * 32}.tmp"):
        draft.unlink()


def write_report(path: Path, content: bytes) -> None:
    """Write a file atomically, and report a failure as a `CloBenchError`."""
    with explained(f"{path} cannot be written", "Free some space, or choose another place."):
        write_whole(path, content)


def cached(key: str, compute: Callable[[], Tensor]) -> Tensor:
    """Load the tensor stored under `key` in torch's hub folder, or compute and store it. Disk errors are ignored."""
    path = Path(torch.hub.get_dir(), "robustbench-clo", f"{key}.npy")
    with suppress(OSError, ValueError, EOFError):
        return torch.from_numpy(np.load(path, allow_pickle=False))
    values, buffer = compute().cpu(), io.BytesIO()
    np.save(buffer, values.numpy())
    with suppress(OSError):
        write_whole(path, buffer.getvalue())
    return values
