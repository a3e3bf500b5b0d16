"""Decides which image the attacker edits: a small image as it is, a photo as the model crops it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import BaseModel
from torch import Tensor
lazy from timm.data import create_transform

from robustbench_clo.core.errors import CloBenchError, whole_number
from robustbench_clo.core.stored import IF_SET
from robustbench_clo.data.catalog import PHOTO_SIZE
from robustbench_clo.data.image_set import UNREPEATABLE, ImageSet
from robustbench_clo.data.images import pixels_of

MIN_SIDE, MAX_SIDE = 4, 1024
SMALL_SIDE = 128
"""Equal-sized images up to this side are attacked as they are, and upscaled inside the model."""


class Framing(BaseModel, frozen=True):
    """How a data set's images are brought to the size that the attacker edits, and from there to the network's."""

    size: tuple[int, int]
    """The height and width of the image that the attacker edits."""
    crop: dict[str, str | float] | None = None
    """timm's evaluation settings that bring a photo to that size. None leaves images as they are."""
    upscale: tuple[int, int] | None = None
    """The size that the network takes, if that is larger than `size`."""
    crop_others: Annotated[dict[str, str | float] | None, IF_SET] = None
    """The same as `crop`, but only for photos of another size, among files that have the right one already."""

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def network_pixels(self) -> int:
        height, width = self.upscale or self.size
        return height * width

    def read(self, image_set: ImageSet, rows: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the uint8 image [3, height, width] of each row."""
        transform: Any = pixels_of
        if crop := self.crop or self.crop_others:
            settings: dict[str, Any] = {"input_size": (3, *self.size), "normalize": False, **crop}
            transform = create_transform(**settings)
        for name, picture in image_set.read(rows):
            fits = not self.crop and (picture.height, picture.width) == self.size
            image = pixels_of(picture) if fits else transform(picture)
            if image.shape[1:] != torch.Size(self.size):
                raise CloBenchError(
                    f"The image {name} is {picture.height}×{picture.width} and others are "
                    f"{self.size[0]}×{self.size[1]}. Give small images one size, or photos a larger --size."
                )
            yield name, image

    def require_repeatable(self, image_set: ImageSet, rows: Sequence[int], images: Iterable[Tensor]) -> None:
        """Read the rows again and check that they give the same images, which random transforms would not."""
        read_again = (image for _, image in self.read(image_set, rows))
        if image_set.may_vary and not all(map(torch.equal, images, read_again, strict=False)):
            raise CloBenchError(UNREPEATABLE)


def first_shapes(image_set: ImageSet) -> list[tuple[int, int]]:
    """Return the sizes of the image set's first images. They decide the framing, so that --limit cannot change it."""
    return [(image.height, image.width) for _, image in image_set.read(range(min(8, image_set.size)))]


def small_size(image_set: ImageSet) -> tuple[int, int] | None:
    """Return the size of the images if they are small and all alike, and else None."""
    shape, *others = set(first_shapes(image_set))
    return shape if not others and max(shape) <= SMALL_SIDE else None


def plain_framing(image_set: ImageSet, size: int | None) -> Framing:
    """Choose a framing without a model: small images stay as they are, and photos are cropped."""
    side = whole_number("size", size, 1) or (None if small_size(image_set) else PHOTO_SIZE)
    return choose_framing(image_set, None, side)


def choose_framing(
    image_set: ImageSet, preprocessing: dict[str, Any] | None, size: int | None, crop: float | None = None
) -> Framing:
    """Choose a framing from the model's timm data config, `preprocessing`, which `size` and `crop` override."""
    shapes = first_shapes(image_set)
    uniform = len(set(shapes)) == 1
    side = size or (None if preprocessing else image_set.photo_size)
    wanted = (side, side) if side else tuple(preprocessing["input_size"][1:]) if preprocessing else None
    if wanted is None:
        framing = Framing(size=shapes[0])
    elif uniform and max(shapes[0]) <= min(SMALL_SIDE, *wanted):
        framing = Framing(size=shapes[0], upscale=None if shapes[0] == wanted else wanted)
    elif image_set.cropped and uniform and shapes[0] == wanted:
        framing = Framing(size=wanted)
    else:
        defaults = {"interpolation": "bilinear", "crop_pct": 0.875, "crop_mode": "center"}
        settings = {key: (preprocessing or {}).get(key, defaults[key]) for key in defaults}
        prepared = uniform and shapes[0] == wanted and not crop and not image_set.earlier_rules
        framing = Framing(size=wanted, crop_others=settings) if prepared else Framing(size=wanted, crop=settings)
    if crop and not framing.crop:
        raise CloBenchError("--crop is for photos that are resized, and these images are attacked as they are.")
    if crop and framing.crop:
        framing = Framing(size=framing.size, crop=framing.crop | {"crop_pct": crop})
    if not MIN_SIDE <= min(framing.size) <= max(*framing.size, *(framing.upscale or ())) <= MAX_SIDE:
        height, width = framing.upscale or framing.size
        raise CloBenchError(
            f"Images of {height}×{width} are outside the limit of {MIN_SIDE} to {MAX_SIDE} pixels a side. "
            "Give the model's input size with --size."
        )
    return framing
