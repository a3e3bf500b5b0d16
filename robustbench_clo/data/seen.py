"""Recognises the images that a model was trained on by their pixels, even if their files have moved."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from PIL import Image

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.selection import select


def fingerprint(picture: Image.Image) -> int:
    """Hash an image's pixels to a signed 64-bit integer."""
    return int.from_bytes(hashlib.sha256(picture.tobytes()).digest()[:8], signed=True)


def with_fingerprints(image_set: ImageSet, fingerprints: dict[int, int]) -> ImageSet:
    """Return the same image set, which adds the fingerprint of each row that it reads to `fingerprints`."""

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        for row, (name, picture) in zip(rows, image_set.read(rows), strict=True):
            fingerprints[row] = fingerprint(picture)
            yield name, picture

    return replace(image_set, read=read)


def unseen_rows(image_set: ImageSet, rows: Sequence[int], seen: Collection[int]) -> list[int]:
    """Return those of the rows whose fingerprints are not in `seen`."""
    images = zip(rows, image_set.read(rows), strict=True)
    return [row for row, (_, picture) in images if fingerprint(picture) not in seen]


def select_unseen(image_set: ImageSet, seen: Collection[int], limit: int | None, seed: int, version: int) -> list[int]:
    """Choose rows as `select` does, from those whose fingerprints are not in `seen`."""
    unseen = unseen_rows(image_set, range(image_set.size), seen)
    if not unseen:
        raise CloBenchError(f"The model was trained on every image of {image_set.name}. Name others with --dataset.")
    return [unseen[row] for row in select(image_set.subset(unseen), limit, seed, version)]
