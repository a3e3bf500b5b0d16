"""`ImageSet`, the common form in which every kind of data set is read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from robustbench_clo.core.errors import CloBenchError

UNREPEATABLE = "The images differ each time they are read. Remove random transforms."
CACHE_PIXELS, MIN_PIXELS_CHARGED = 6 * 2**20, 32**2
"""The cache holds about 30 MB. A tiny image is charged a minimum, for the memory of its Python object."""
CONFIRMED_FIRST, CONFIRMED_EVERY = 128, 16
"""The images that are read twice. They are spread out, since only a part of a joined Dataset may be random."""


@dataclass(frozen=True)
class ImageSet:
    """Labelled images in numbered rows, which are decoded only when they are read."""

    name: str
    size: int
    label: Callable[[int], int]
    """Returns a row's label: an index into `class_names`, or the model's own index if there are no names."""
    read: Callable[[Sequence[int]], Iterator[tuple[str, Image.Image]]]
    """Yields the name and RGB image of each of the given ascending rows."""
    class_names: Sequence[str] | None = None
    numbered: bool = True
    """Whether the data set itself numbers its classes. Folders and names in a CSV do not."""
    photo_size: int | None = None
    """The side to which photos are cropped for a model that does not state its input size."""
    cropped: bool = False
    """Whether images of the model's size count as cropped already, as tensors do."""
    empty_classes: Sequence[str] = ()
    """The names of class folders that hold no image."""
    is_published: bool = False
    """Whether it was opened by a name from the catalog."""
    is_demo: bool = False
    """Whether it is the default sample of 20 photos."""
    may_vary: bool = False
    """Whether the user's code makes the images, and so could make different ones each time."""
    from_folders: bool = False
    """Whether the class names are those of folders, which loaders number in different orders."""
    held: Sequence[int] = ()
    """Every row's label, where that is known without reading an image."""
    earlier_rules: bool = False
    """Whether it is read as it was before version 3 of the rules, so that older results can be verified."""
    chosen: Sequence[int] = ()
    """The rows of stored results, which `select` returns for a limit of their number."""

    def subset(self, rows: Sequence[int]) -> ImageSet:
        """Return an image set of only these ascending rows, numbered from zero."""

        def read(chosen: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
            return self.read([rows[row] for row in chosen])

        return replace(self, size=len(rows), label=lambda row: self.label(rows[row]), read=read, chosen=())

    def cached(self) -> ImageSet:
        """Return the same image set with a cache of the first images that it reads.

        If the images may vary, a sample of them is read a second time, and must then be the same.
        """
        kept: dict[int, tuple[str, Image.Image]] = {}
        unconfirmed: set[int] = set()
        room = CACHE_PIXELS

        def read(rows: Sequence[int]) -> Iterator[tuple[str, Image.Image]]:
            nonlocal room
            known = {row: kept[row] for row in rows if row in kept and row not in unconfirmed}
            fresh = self.read([row for row in rows if row not in known])
            for row in rows:
                name, picture = known.get(row) or next(fresh)
                if row in unconfirmed:
                    if picture.tobytes() != kept[row][1].tobytes():
                        raise CloBenchError(UNREPEATABLE)
                    unconfirmed.remove(row)
                if row not in kept and (room := room - max(MIN_PIXELS_CHARGED, picture.width * picture.height)) >= 0:
                    kept[row] = name, picture
                    if self.may_vary and (len(kept) <= CONFIRMED_FIRST or len(kept) % CONFIRMED_EVERY == 0):
                        unconfirmed.add(row)
                yield name, picture

        return replace(self, read=read)


def from_names(names: Sequence[str]) -> tuple[list[str], list[int]]:
    """Turn each row's class name into the sorted list of classes and each row's index in that list."""
    classes = sorted(set(names))
    index = {name: position for position, name in enumerate(classes)}
    return classes, [index[name] for name in names]
