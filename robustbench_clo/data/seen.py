"""Recognises the images that a model was trained on, by their pixels, wherever they have moved."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from PIL import Image

from robustbench_clo.data.selection import select
from robustbench_clo.data.source import Source
from robustbench_clo.errors import CloBenchError


def fingerprint(picture: Image.Image) -> int:
    return int.from_bytes(hashlib.sha256(picture.tobytes()).digest()[:8], signed=True)


def recording(source: Source, fingerprints: dict[int, int]) -> Source:
    """The same source, which notes the fingerprint of each row that is read."""

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        for row, (name, picture) in zip(rows, source.read(rows), strict=True):
            fingerprints[row] = fingerprint(picture)
            yield name, picture

    return replace(source, read=read)


def unseen_rows(source: Source, rows: Sequence[int], seen: Collection[int]) -> list[int]:
    return [row for row, (_, picture) in zip(rows, source.read(rows), strict=True) if fingerprint(picture) not in seen]


def select_unseen(source: Source, seen: Collection[int], limit: int | None, seed: int, version: int) -> list[int]:
    unseen = unseen_rows(source, range(source.size), seen)
    if not unseen:
        raise CloBenchError(f"The model was trained on every image of {source.name}. Name others with --dataset.")
    return [unseen[row] for row in select(source.subset(unseen), limit, seed, version)]
