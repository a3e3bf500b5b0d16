"""Several defenses in a row. The first sees the attacker's image, and the last hands it to the network."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.types import Size
from robustbench_clo.plugins.protocols import Defense, Fitted, Hardening, Slicing
from robustbench_clo.plugins.registry import Plugin, PluginIdentity, is_file_plugin, load_plugin

Defenses = str | Defense | Sequence[str | Defense]
Stored = str | list[str] | None
"""Defenses as stored files name them: None, one name, or a list of several names."""

MAX_DEFENSES = 8


def listed(specs: Any) -> list[Any]:
    """Turn a value that names no item, one item or several into a list."""
    return list(specs) if isinstance(specs, list | tuple) else [specs] if specs else []


def stored[T](items: list[T]) -> T | list[T] | None:
    """Turn a list into its stored form, the inverse of `listed`: None, the only item, or the list."""
    return items if len(items) > 1 else next(iter(items), None)


def joined(specs: Stored) -> str | None:
    """Join the names of defenses for display, as in `median + jpeg`, or return None if there are none."""
    return " + ".join(listed(specs)) or None


@dataclass(frozen=True)
class Chain:
    """The loaded defenses of one model, in the order in which an image passes through them."""

    links: Sequence[Plugin[Defense]] = ()

    @classmethod
    def load(cls, specs: Defenses | None) -> Chain:
        if len(listed(specs)) > MAX_DEFENSES:
            raise CloBenchError(f"{len(listed(specs))} defenses are named, and the limit is {MAX_DEFENSES}.")
        return cls([load_defense(spec) for spec in listed(specs)])

    @classmethod
    def load_installed(cls, specs: Stored | Sequence[str]) -> Chain:
        """Load defenses by their installed names only, since a model folder must never name code to run."""
        if any(not isinstance(spec, str) or _names_code(spec) for spec in listed(specs)):
            raise CloBenchError(
                "A model folder runs no code, so its defense cannot be a file or an object. "
                "Install the defense under a name, as docs/plugins.md shows."
            )
        return cls.load(specs)

    def __len__(self) -> int:
        return len(self.links)

    @property
    def name(self) -> str | None:
        return joined([link.name for link in self.links])

    @property
    def identity(self) -> list[PluginIdentity]:
        return [link.identity for link in self.links]

    @property
    def revisions(self) -> list[PluginIdentity]:
        """The identities that a name and options do not settle: of third-party defenses, and ours past version 1."""
        return [each for each in self.identity if each.state or each.version != "1"]

    @property
    def spelt_out(self) -> Stored:
        """The defenses' names with every option's value, defaults included."""
        return stored([link.spelt_out for link in self.links])

    @property
    def slices(self) -> bool:
        """Whether any defense cuts the image into slices."""
        return bool(self.of(Slicing))

    @property
    def needs_training(self) -> list[Plugin[Any]]:
        """The defenses that work only on a model that went through `train`."""
        return self.of(Fitted) + self.of(Hardening)

    def of(self, protocol: type) -> list[Plugin[Any]]:
        """Return the defenses that follow a protocol."""
        return [link for link in self.links if isinstance(link.instance, protocol)]

    def sizes(self, size: Size) -> list[Size]:
        """Return the size of the images that each defense gets, followed by the size that the network gets."""

        def output_size(size: Size, link: Plugin[Defense]) -> Size:
            return link.instance.input_size(size) if isinstance(link.instance, Slicing) else size

        return list(accumulate(self.links, output_size, initial=size))


def _names_code(spec: str) -> bool:
    """Tell whether a spec names a Python file, if only in an option, as `adversarial:attack=mine.py:Attack` does."""
    return is_file_plugin(spec) or ".py:" in spec


def locate_defenses(specs: Any) -> Stored:
    """Name the defenses so that they can be loaded from any folder. Return None if one of them is an object."""
    if not all(isinstance(spec, str) for spec in listed(specs)):
        return None
    return stored([str(Path(spec).expanduser().absolute()) if is_file_plugin(spec) else spec for spec in listed(specs)])


def load_defense(spec: str | Defense) -> Plugin[Defense]:
    return load_plugin("defense", spec, Defense)
