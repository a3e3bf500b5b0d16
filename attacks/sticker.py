"""Pastes your PNG files, scaled to the budget, at a random place. One blind trial."""

from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.images import pixels_of, to_rgb
from robustbench_clo.search.arena import Arena

from .shared.placing import Placing, Rotation, Scale


class Sticker:
    version = 1
    searches = False
    threats = ("patch",)

    def __init__(self, file: Path | None = None, rotation: Rotation = 0, scale: Scale = 1) -> None:
        """`file` may be a folder: each image then gets one of its PNG files."""
        if file is None:
            raise CloBenchError("sticker needs a PNG file or a folder of them, as in sticker:toaster.png.")
        path = Path(file).expanduser()
        files = sorted(path.glob("[!.]*.[pP][nN][gG]")) if path.is_dir() else [path]
        if not files:
            raise CloBenchError(f"{path} holds no PNG files.")
        self._pictures, self._placing = list(map(_read, files)), Placing(rotation, scale)

    def default_queries(self, pixels: int) -> int:
        return 1

    def run(self, arena: Arena) -> None:
        self._placing.try_once(arena, torch.stack([_fitted(picture, arena.patch.side) for picture in self._pictures]))


def _read(file: Path) -> Image.Image:
    with explained(f"The sticker {file} cannot be read"), Image.open(file) as stored:
        upright = ImageOps.exif_transpose(stored)
        picture = to_rgb(upright, str(file))
        picture.putalpha(upright.convert("RGBA").getchannel("A"))
    if not picture.getbbox():
        raise CloBenchError(f"The sticker {file} is wholly transparent.")
    return picture


def _fitted(picture: Image.Image, side: int) -> Tensor:
    """The picture scaled to fit a transparent square of this side, with its proportions kept."""
    width, height = (max(1, round(side * length / max(picture.size))) for length in picture.size)
    square = Image.new("RGBA", (side, side))
    resized = picture.resize((width, height), Image.Resampling.BILINEAR)
    square.paste(resized, ((side - width) // 2, (side - height) // 2))
    return to_unit(pixels_of(square))
