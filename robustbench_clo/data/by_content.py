"""Finds the images of stored results in any copy of their data set, whatever its order, layout and file names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, cycle
from typing import NamedTuple

from PIL import Image

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import key_of
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.seen import fingerprint

READ_AT_ONCE = 256
"""An image set reads ascending rows, so this many are held in memory while they are put in order."""


class StoredImage(NamedTuple):
    row: int
    name: str
    key: str


def image_key(fingerprint: int) -> str:
    return key_of(fingerprint)[:16]


def rearranged(image_set: ImageSet, wanted: Sequence[StoredImage]) -> ImageSet:
    """Return the image set with the wanted images in their stored rows, under their stored names, and `chosen`."""
    found = _rows_of(image_set, wanted)
    if missing := sum(each.key not in found for each in wanted):
        raise CloBenchError(
            f"{image_set.name} lacks {missing:,} of the {len(wanted):,} images that were scored. Give --dataset a "
            "copy that has them, with the same pixels: resizing an image or saving it as JPEG changes them."
        )
    moved, names = {each.row: found[each.key] for each in wanted}, {each.row: each.name for each in wanted}
    # The other images stay, since --restrict-classes counts their classes.
    others = cycle(sorted(set(range(image_set.size)) - set(moved.values())) or [0])
    sources = [moved[row] if row in moved else next(others) for row in range(max(image_set.size, max(moved) + 1))]

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        for part in batched(rows, READ_AT_ONCE, strict=False):
            ascending = sorted({sources[row] for row in part})
            images = dict(zip(ascending, image_set.read(ascending), strict=True))
            for row in part:
                name, picture = images[sources[row]]
                yield names.get(row, name), picture

    def label(row: int) -> int:
        return image_set.label(sources[row])

    return replace(image_set, size=len(sources), label=label, read=read, chosen=sorted(moved))


def _rows_of(image_set: ImageSet, wanted: Sequence[StoredImage]) -> dict[str, int]:
    """The row of each wanted key that the image set has. The stored rows are tried first, since most copies match."""
    keys, found = {each.key for each in wanted}, dict[str, int]()
    for rows in ([each.row for each in wanted if each.row < image_set.size], range(image_set.size)):
        for row, (_, picture) in zip(rows, image_set.read(rows), strict=True):
            if (key := image_key(fingerprint(picture))) in keys:
                found.setdefault(key, row)
            if len(found) == len(keys):
                return found
    return found
