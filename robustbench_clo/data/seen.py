"""Recognises the images that a model was trained on, by their pixels, wherever they have moved."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from PIL import Image

from robustbench_clo.data.source import Source
from robustbench_clo.errors import CloBenchError


def fingerprint(picture: Image.Image) -> int:
    return int.from_bytes(hashlib.sha256(picture.tobytes()).digest()[:8], signed=True)


def recording(source: Source, fingerprints: set[int]) -> Source:
    """The same source, which adds each image that is read to the set."""

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        for name, picture in source.read(rows):
            fingerprints.add(fingerprint(picture))
            yield name, picture

    return replace(source, read=read)


def unseen_rows(source: Source, rows: Sequence[int], seen: Collection[int]) -> list[int]:
    return [row for row, (_, picture) in zip(rows, source.read(rows), strict=True) if fingerprint(picture) not in seen]


def select_unseen(source: Source, seen: Collection[int], limit: int | None, seed: int) -> list[int]:
    unseen = unseen_rows(source, range(source.size), seen)
    if not unseen:
        raise CloBenchError(f"The model was trained on every image of {source.name}. Name others with --dataset.")
    return [unseen[row] for row in source.subset(unseen).select(limit, seed)]
