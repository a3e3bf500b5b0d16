"""`draw` shows how PROSIS cuts an image into patches and reorders them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.files import write_report
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.framing import MAX_SIDE, plain_framing
from robustbench_clo.data.images import decode, pixels_of
from robustbench_clo.plotting.plots import METADATA, rendered, styled
from robustbench_clo.plugins.chains import load_defense

MAX_RANKS_SHOWN = 256
DEFAULT_FILE = "prosis.png"


def draw(
    image: str | os.PathLike[str] | None = None,
    *,
    dataset: Any = None,
    row: int = 0,
    defense: str = "prosis3d",
    size: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> list[int]:
    """Draw what PROSIS makes of an image: its patches, their ranks, the 2D layout and the volume.

    Args:
        image: An image file. Give either this or `dataset`.
        dataset: A data set, in any form that `evaluate` takes.
        row: The image's row in the data set.
        defense: "prosis2d" or "prosis3d", with any options.
        size: The side in pixels to which a photo is scaled.
        out: The PNG file to write. The default is prosis.png.

    Returns:
        The patches from the first rank to the last, each as its number in raster order.

    Example:
        >>> order = draw(dataset="shapes", defense="prosis3d:patch=8", out="prosis.png")
        >>> len(order)
        16
    """
    plugin, path = load_defense(defense), Path(out or DEFAULT_FILE).expanduser()
    if out is None and path.exists() and not _is_a_drawing(path):
        raise CloBenchError(f"{path} would be overwritten, and `draw` did not write it. Name a file with --out.")
    if not hasattr(plugin.instance, "prosis"):
        raise CloBenchError(f"{plugin.name} ranks no patches. Draw prosis2d or prosis3d.")
    if (image is None) == (dataset is None):
        raise CloBenchError("Name an image file or a --dataset, and not both.")
    if path.suffix.lower() != ".png" or (image and path.resolve() == Path(image).expanduser().resolve()):
        raise CloBenchError(f"--out {out} must be a .png file, and not the image itself.")
    if image is not None:
        picture = decode(Path(image).expanduser(), str(image))
        picture.thumbnail((whole_number("size", size, 1, MAX_SIDE) or MAX_SIDE,) * 2)
        pixels = pixels_of(picture)
    else:
        image_set = open_image_set(dataset)
        framing = plain_framing(image_set, size)
        _, pixels = next(framing.read(image_set, [whole_number("row", row, 0, image_set.size - 1) or 0]))
    prosis = plugin.instance.prosis()
    ranks = prosis.rank(pixels[None])
    partition, inside = prosis.tiled(pixels[None])
    volume = partition.cut(inside, ranks)[0]
    across = len(partition.columns)
    layout = prosis(pixels[None], ranks)[0] if prosis.output == "2d" else make_grid(volume, across, 0)
    write_report(path, _figure(plugin.name, pixels, ranks[0], volume, layout, across))
    return ranks[0].tolist()  # type: ignore[no-any-return]


def _is_a_drawing(path: Path) -> bool:
    with suppress(OSError), Image.open(path) as picture:
        return bool(METADATA["png"].items() <= picture.info.items())
    return False


@styled
def _figure(title: str, image: Tensor, ranks: Tensor, volume: Tensor, laid_out: Tensor, across: int) -> bytes:
    """Render the four panels.

    `ranks` lists the patches' numbers by rank, and `volume` [patches, 3, side, side] holds the patches in that order.
    `across` is the number of patches in a row of the image.
    """
    figure, count, side = Figure((14, 4.2), layout="constrained"), len(ranks), volume.shape[-1]
    figure.suptitle(title)
    patches, ranked, layout, stack = panels = figure.subplots(1, 4)
    for panel, name in zip(panels, ("Patches", "Ranks", "2D layout", "Volume, first rank in front"), strict=True):
        panel.set_axis_off()
        panel.set_title(name)

    def show(panel: Any, pixels: Tensor, **options: Any) -> None:
        panel.imshow(pixels.permute(1, 2, 0).numpy(), interpolation="nearest", **options)

    gap = max(1, side // 8)
    show(patches, make_grid(volume[ranks.argsort()], across, gap, pad_value=255))
    show(layout, laid_out)
    show(ranked, image)
    places = ranks.argsort().view(-1, across).numpy()
    ranked.imshow(places, "viridis", alpha=0.45, extent=(-0.5, across * side - 0.5, len(places) * side - 0.5, -0.5))
    ranked.set(xlim=(-0.5, max(image.shape[2], across * side)), ylim=(max(image.shape[1], len(places) * side), -0.5))
    for (y, x), rank in np.ndenumerate(places) if count <= MAX_RANKS_SHOWN else ():
        centre = (x + 0.5) * side - 0.5, (y + 0.5) * side - 0.5
        ranked.text(*centre, str(rank + 1), color="white", ha="center", va="center", size=min(14, 80 / across))
    for rank in reversed(range(0, count, -(-count // MAX_RANKS_SHOWN))):
        shift = 2 * rank / count
        show(stack, F.pad(volume[rank], [side // max(24, 2 * count)] * 4, value=255), extent=(shift, shift + 1) * 2)
    stack.set(xlim=(0, 3), ylim=(0, 3))
    return rendered(figure)
