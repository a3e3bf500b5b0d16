"""The one shape that every data set takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from robustbench_clo.core.errors import CloBenchError

HELD_OUT_SPLITS = ("test", "validation", "val", "valid")
KEPT_PIXELS, LEAST_PIXELS = 6 * 2**20, 32**2
"""About 30 MB of pictures. A tiny one still takes the room of its object."""


class MissingSplit(CloBenchError):
    """The data set is there, but not the split that was asked for."""


class Unlabelled(MissingSplit):
    pass


@dataclass(frozen=True)
class ImageSet:
    name: str
    size: int
    label: Callable[[int], int]
    """A row's label: an index into `class_names`, or the model's own index where there are none."""
    read: Callable[[Sequence[int]], Iterator[tuple[str, Image.Image]]]
    """The name and RGB image of each of the given ascending rows."""
    class_names: Sequence[str] | None = None
    numbered: bool = True
    """Whether the data set itself numbers its classes. Folders and names in a CSV do not."""
    photo_size: int | None = None
    """The crop for a model that does not state its own."""
    cropped: bool = False
    """Whether images of the model's size count as cropped already, as tensors do."""
    empty_classes: Sequence[str] = ()
    """Class folders without an image."""
    is_published: bool = False
    """True if it was opened by a name from the catalog."""
    is_demo: bool = False
    """True for the 20 photos that a first run uses."""
    may_vary: bool = False
    """Whether the user's code makes the images, and could make others each time."""

    def subset(self, rows: Sequence[int]) -> ImageSet:
        """Only these ascending rows, numbered anew."""
        return replace(
            self,
            size=len(rows),
            label=lambda row: self.label(rows[row]),
            read=lambda chosen: self.read([rows[row] for row in chosen]),
        )

    def keeping(self) -> ImageSet:
        """The same source, which keeps the first pictures that it reads for the next time."""
        kept: dict[int, tuple[str, Image.Image]] = {}
        room = KEPT_PIXELS

        def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
            nonlocal room
            known = dict(kept)
            fresh = self.read([row for row in rows if row not in known])
            for row in rows:
                name, picture = known.get(row) or next(fresh)
                if row not in kept and (room := room - max(LEAST_PIXELS, picture.width * picture.height)) >= 0:
                    kept[row] = name, picture
                yield name, picture

        return self if self.may_vary else replace(self, read=read)


def choose_split(found: Sequence[str], split: str | None, where: object) -> str:
    """The split asked for, or else a held-out one. Training images are never scored unasked."""
    for wanted in [split] if split else HELD_OUT_SPLITS:
        for name in found:
            if name.casefold() == wanted.casefold():
                return name
    missing = f"no split {split!r}" if split else "no test or validation split"
    raise MissingSplit(f"{where} has {missing}. With --split, choose from: {', '.join(sorted(found)) or 'none'}.")


def from_names(names: Sequence[str]) -> tuple[list[str], list[int]]:
    """The sorted class names, and each row's index among them."""
    classes = sorted(set(names))
    index = {name: position for position, name in enumerate(classes)}
    return classes, [index[name] for name in names]
