"""Recognises the images that a model was trained on, by their pixels, wherever they have moved."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from PIL import Image

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.selection import select


def fingerprint(picture: Image.Image) -> int:
    return int.from_bytes(hashlib.sha256(picture.tobytes()).digest()[:8], signed=True)


def with_fingerprints(image_set: ImageSet, fingerprints: dict[int, int]) -> ImageSet:
    """The same source, which notes the fingerprint of each row that is read."""

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        for row, (name, picture) in zip(rows, image_set.read(rows), strict=True):
            fingerprints[row] = fingerprint(picture)
            yield name, picture

    return replace(image_set, read=read)


def unseen_rows(image_set: ImageSet, rows: Sequence[int], seen: Collection[int]) -> list[int]:
    return [
        row for row, (_, picture) in zip(rows, image_set.read(rows), strict=True) if fingerprint(picture) not in seen
    ]


def select_unseen(image_set: ImageSet, seen: Collection[int], limit: int | None, seed: int, version: int) -> list[int]:
    unseen = unseen_rows(image_set, range(image_set.size), seen)
    if not unseen:
        raise CloBenchError(f"The model was trained on every image of {image_set.name}. Name others with --dataset.")
    return [unseen[row] for row in select(image_set.subset(unseen), limit, seed, version)]
