"""Gives row numbers to a data set that can only be iterated, by copying its images to a temporary file."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from tempfile import TemporaryFile
from typing import Any

from PIL import Image

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.image_set import UNREPEATABLE, ImageSet
from robustbench_clo.data.memory import Naming
from robustbench_clo.data.values import as_classes, as_index, as_picture, is_name

MAX_BYTES, MAX_IMAGES = 8 * 2**30, 10**6
"""A stream may never end."""
COMPARED = 256


@dataclass(frozen=True, slots=True)
class Copy:
    """Where one image of a stream lies in the temporary file."""

    digest: bytes
    label: int | str
    size: tuple[int, int]
    offset: int


def open_stream(stream: Iterable[Any], parts: Callable[[Any], Sequence[Any]], naming: Naming) -> ImageSet:
    """Open a stream of items or batches. One that shuffles is put in an order that follows from its images alone."""
    with explained("The stream's images cannot be written to a temporary file", "Set TMPDIR to a folder with room."):
        file, copies = TemporaryFile(), list[Copy]()  # noqa: SIM115 (it lives as long as `read`)
        for digest, label, size, pixels in _images(stream, parts):
            copies.append(Copy(digest, label, size, file.tell()))
            file.write(pixels)
        file.flush()

    def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
        for row in rows:
            size, offset = copies[row].size, copies[row].offset
            yield str(row), Image.frombytes("RGB", size, os.pread(file.fileno(), 3 * size[0] * size[1], offset))

    weakref.finalize(read, file.close)
    if [each[0] for each in islice(_images(stream, parts), COMPARED)] != [copy.digest for copy in copies[:COMPARED]]:
        copies.sort(key=lambda copy: copy.digest)
        if sorted(each[0] for each in _images(stream, parts)) != [copy.digest for copy in copies]:
            raise CloBenchError(UNREPEATABLE)
    names, labels = as_classes([copy.label for copy in copies])
    name = type(stream).__name__
    return ImageSet(
        name, len(copies), labels.__getitem__, read, names or naming.names, not names, cropped=True, held=labels
    )


def _images(
    stream: Iterable[Any], parts: Callable[[Any], Sequence[Any]]
) -> Iterator[tuple[bytes, int | str, tuple[int, int], bytes]]:
    """Yield each image's digest, label, size and pixels."""
    row = total = 0
    with explained("The stream's items cannot be read as (image, label)"):
        for item in stream:
            images, labels, *_ = parts(item)
            for image, label in (
                zip(images, labels, strict=True) if getattr(images, "ndim", 0) == 4 else [(images, labels)]
            ):
                picture, label = as_picture(image, row), label if is_name(label) else as_index(label, row)
                pixels = picture.tobytes()
                row, total = row + 1, total + len(pixels)
                if row > MAX_IMAGES or total > MAX_BYTES:
                    raise CloBenchError(
                        f"The stream has more than {MAX_IMAGES:,} images or {MAX_BYTES // 2**30} GB of pixels. "
                        "Give a part of it, such as list(itertools.islice(stream, 1000))."
                    )
                yield (
                    hashlib.sha256(repr((label, picture.size)).encode() + pixels).digest(),
                    label,
                    picture.size,
                    pixels,
                )
