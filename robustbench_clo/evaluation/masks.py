"""Reads `--region`, a mask of the pixels that the attacker may change."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.regions import Region
from robustbench_clo.data.framing import first_shapes
from robustbench_clo.data.images import decode, pixels_of, to_rgb
from robustbench_clo.evaluation.task import Task


def read_region(given: Any, task: Task) -> Region | None:
    """The white pixels of the mask, in the image that is attacked. None if that is the whole image."""
    picture, framing = picture_of_region(given), task.framing
    size = picture.height, picture.width
    if size == framing.size:
        pixels = pixels_of(picture)
    elif framing.crop and set(first_shapes(task.image_set)) == {size}:
        # It was drawn on the photos, so it is resized and cropped as they are.
        _, pixels = next(framing.read(replace(task.image_set, read=lambda rows: iter([("mask", picture)])), [0]))
    else:
        raise CloBenchError(
            f"The region is {size[0]}×{size[1]}, and the attacker edits images of {framing.size[0]}×{framing.size[1]}. "
            "Give a mask of that size, or of the photos' own size if they all have one."
        )
    if not (mask := pixels.amin(0) >= 128).any():
        raise CloBenchError("The region has no white pixel in the image that is attacked. Paint what may change white.")
    return None if mask.all() else Region(mask)


def picture_of_region(given: Any) -> Image.Image:
    """The mask as an RGB picture. An array follows the same rules as a file."""
    if isinstance(given, str | os.PathLike):
        picture = decode(Path(given).expanduser(), str(given))
        with Image.open(Path(given).expanduser()) as stored:
            _refuse_transparency(stored)
    elif isinstance(given, Image.Image):
        _refuse_transparency(given)
        picture = to_rgb(given, "region")
    else:
        with explained("The region is neither an image file nor an array [height, width]"):
            values = np.asarray(given.detach().cpu() if isinstance(given, torch.Tensor) else given).squeeze()
            white = values >= (0.5 if values.max() <= 1 else 128)
            return Image.fromarray(white.astype(np.uint8) * 255).convert("RGB")
    # A mask that was saved from an array of 0 and 1 looks black.
    return picture.point(lambda value: 255 * value) if np.asarray(picture).max() == 1 else picture


def _refuse_transparency(mask: Image.Image) -> None:
    if mask.has_transparency_data and mask.convert("RGBA").getchannel("A").getextrema()[0] != 255:
        raise CloBenchError("The region has transparent pixels, which are neither black nor white. Flatten it.")
