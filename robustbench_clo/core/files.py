"""Files that appear whole or not at all, and the cache of results that can be made again."""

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
    """A hash of values that JSON can hold, or of pydantic models."""
    return hashlib.sha256(
        json.dumps(parts, sort_keys=True, default=methodcaller("model_dump", mode="json")).encode()
    ).hexdigest()[:24]


def seed_of(*parts: object) -> int:
    return int(key_of(*parts)[:15], 16)


def digest_of(values: Tensor) -> str:
    return key_of(hashlib.sha256(values.cpu().contiguous().numpy().data).hexdigest(), list(values.shape))


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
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
    """Those that a killed process left. Nothing else may be writing there."""
    for draft in folder.glob(f".{'[0-9a-f]' * 32}.tmp"):
        draft.unlink()


def write_report(path: Path, content: bytes) -> None:
    with explained(f"{path} cannot be written", "Free some space, or choose another place."):
        write_whole(path, content)


def cached(key: str, compute: Callable[[], Tensor]) -> Tensor:
    """Kept beside torch's own downloads. A cache that cannot be read or written only costs time."""
    path = Path(torch.hub.get_dir(), "robustbench-clo", f"{key}.npy")
    with suppress(OSError, ValueError, EOFError):
        return torch.from_numpy(np.load(path, allow_pickle=False))
    values, buffer = compute().cpu(), io.BytesIO()
    np.save(buffer, values.numpy())
    with suppress(OSError):
        write_whole(path, buffer.getvalue())
    return values
