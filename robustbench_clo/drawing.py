"""`draw`: what PROSIS makes of one image."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor
from torchvision.utils import make_grid

from robustbench_clo.data.catalog import open_source
from robustbench_clo.data.framing import MAX_SIDE, plain_framing
from robustbench_clo.data.images import decode
from robustbench_clo.errors import CloBenchError, explained, whole_number
from robustbench_clo.files import write_whole
from robustbench_clo.plots import prosis_figure
from robustbench_clo.registry import load_defense


def draw(
    image: str | os.PathLike[str] | None = None,
    *,
    dataset: Any = None,
    row: int = 0,
    defense: str = "prosis3d",
    size: int | None = None,
    out: str | os.PathLike[str] = "prosis.png",
) -> list[int]:
    """Draw the patches, ranks, 2D layout and volume of an image file or a data set's row. Returns the order."""
    plugin, path = load_defense(defense), Path(out).expanduser()
    if not hasattr(plugin.instance, "prosis"):
        raise CloBenchError(f"{plugin.name} ranks no patches. Draw prosis2d or prosis3d.")
    if (image is None) == (dataset is None):
        raise CloBenchError("Name an image file or a --dataset, and not both.")
    if path.suffix.lower() != ".png" or (image and path.resolve() == Path(image).expanduser().resolve()):
        raise CloBenchError(f"--out {out} must be a .png file, and not the image itself.")
    if image is not None:
        picture = decode(Path(image).expanduser(), str(image))
        picture.thumbnail((whole_number("size", size, 1, MAX_SIDE) or MAX_SIDE,) * 2)
        pixels: Tensor = pil_to_tensor(picture)
    else:
        source = open_source(dataset)
        _, pixels = next(plain_framing(source, size).read(source, [whole_number("row", row, 0, source.size - 1) or 0]))
    prosis = plugin.instance.prosis()
    ranks = prosis.rank(pixels[None])
    partition = prosis.partition((pixels.shape[1], pixels.shape[2]))
    volume = partition.cut(pixels[None, :, : partition.size[0], : partition.size[1]], ranks)[0]
    across = len(partition.columns)
    layout = prosis(pixels[None], ranks)[0] if prosis.output == "2d" else make_grid(volume, across, 0)
    figure = prosis_figure(plugin.name, pixels, ranks[0], volume, layout, across)
    with explained(f"The figure cannot be written to {out}", "Choose another --out."):
        write_whole(path, figure)
    return ranks[0].tolist()  # type: ignore[no-any-return]
