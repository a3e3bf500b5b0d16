"""Decodes files into upright 8-bit RGB images, and converts between Pillow images and tensors."""

import io
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from robustbench_clo.core.edits import to_bytes
from robustbench_clo.core.errors import CloBenchError, explained

USUAL_FORMATS = "JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"
"""Files in these formats start with magic bytes, so they can be recognised without an extension."""
# Formats that Pillow cannot open count as images too, so that they raise an error and do not vanish.
UNSUPPORTED_IMAGES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".svg"}
NOT_PHOTOS = {".pdf", ".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps", ".ico"}
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What each EXIF orientation asks for. Pillow's `exif_transpose` also writes the tags again, and fails on bad ones."""
ROUNDING = 1e-3  # undoing a normalisation leaves values slightly outside [0, 1]


def checked_bytes(images: Any, what: str = "A batch of images") -> Tensor:
    """Convert images to uint8, and refuse floats outside [0, 1]. `what` names the images in the error."""
    values = torch.as_tensor(images)
    if values.dtype == torch.uint8:
        return values
    low, high = map(float, values.detach().aminmax())
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise CloBenchError(
            f"{what} has values from {low:.3g} to {high:.3g}. Give floats in [0, 1] or uint8, "
            "and put any normalisation inside the model."
        )
    return to_bytes(values)


def pixels_of(picture: Image.Image) -> Tensor:
    """Convert a Pillow image to a uint8 tensor [channels, height, width]."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def picture_of(pixels: Tensor) -> Image.Image:
    """Convert a uint8 tensor [channels, height, width] to a Pillow image."""
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def as_png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


@cache
def _formats() -> list[str]:
    """List the formats for Pillow to try, the usual ones first. EPS is left out, as it would run another program."""
    Image.init()
    return [name for name in dict.fromkeys([*USUAL_FORMATS, *Image.ID]) if name != "EPS"]


def decode(file: Path | IO[bytes], name: str) -> Image.Image:
    """Read an image file as RGB, turned upright as its EXIF data says."""
    fault = f"The image {name} cannot be read"
    with explained(fault, "Repair or remove it."), Image.open(file, formats=_formats()) as image:
        picture, turn = to_rgb(image, name), UPRIGHT.get(_orientation(image))
        return picture if turn is None else picture.transpose(turn)


def _orientation(image: Image.Image) -> Any:
    """Return the EXIF orientation. If the tags cannot be read, the image stays as it is stored, as in a viewer."""
    with suppress(SyntaxError, ValueError, struct.error), warnings.catch_warnings(action="ignore"):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


@cache
def _suffixes() -> set[str]:
    return (Image.registered_extensions().keys() | UNSUPPORTED_IMAGES) - NOT_PHOTOS


def is_image_name(name: str) -> bool:
    """Tell whether a file's name ends in an image's extension."""
    return name[name.rfind(".") :].lower() in _suffixes()


def to_rgb(image: Image.Image, name: str) -> Image.Image:
    """Convert an image of any mode with 8 or 16 bits to 8-bit RGB."""
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    if image.mode in ("I", "F") and not is_16_bit:
        raise CloBenchError(f"The image {name} has 32-bit values of unknown range. Save it with 8 or 16 bits.")
    if is_16_bit:  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def read_files(root: Path, names: Sequence[str], rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
    """Yield the name and the decoded image of each row, where `names` holds every row's path below `root`."""
    for row in rows:
        yield as_text(names[row]), decode(root / names[row], str(root / names[row]))


def as_text(file_name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, as in some old archives, so that the name can be stored."""
    return os.fsencode(file_name).decode(errors="backslashreplace")
