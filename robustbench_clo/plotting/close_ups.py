"""An attacked image beside the clean one, with its edit enlarged."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from robustbench_clo.plotting.examples import TILE, tile

MIN_SIDE, MAX_RINGS = 9, 32
"""A close-up is at least this many pixels wide. More rings than this would hide the image."""


def close_up(
    clean: Image.Image, attacked: Image.Image, positions: Sequence[int], is_patch: bool
) -> tuple[list[Image.Image], int]:
    """Return tiles of the clean image, the attacked one and a close-up, and how many edited pixels that shows.

    The close-up holds a whole patch, or else the densest cluster of edited pixels.
    """
    places = np.stack(np.divmod(positions, clean.width), 1)
    wanted = round(1.5 * (np.ptp(places, 0).max() + 1)) if is_patch else max(clean.size) // 12
    side = min(max(wanted, MIN_SIDE), *clean.size)
    centres = (places.min(0) + places.max(0))[None] // 2 if is_patch else places
    corners = (centres - side // 2).clip(0, (clean.height - side, clean.width - side))
    offsets = places - corners[:, None]
    inside = ((offsets >= 0) & (offsets < side)).all(2)
    best = inside.sum(1).argmax()
    top, left = corners[best].tolist()
    box, is_ringed = (left, top, left + side, top + side), not is_patch and len(positions) <= MAX_RINGS
    enlarged = tile(attacked.crop(box), (offsets[best, inside[best]] @ (side, 1)).tolist() if is_ringed else [])
    whole = tile(attacked, positions if is_ringed else [])
    frame = [edge * TILE / max(clean.size) for edge in box]
    ImageDraw.Draw(whole).rectangle([*frame[:2], frame[2] - 1, frame[3] - 1], outline="yellow", width=1)
    return [tile(clean, []), whole, enlarged], int(inside[best].sum())
