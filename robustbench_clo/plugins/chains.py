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
"""How files name defenses: none, one, or a list of several."""

MAX_DEFENSES = 8


def listed(specs: Any) -> list[Any]:
    return list(specs) if isinstance(specs, list | tuple) else [specs] if specs else []


def stored[T](items: list[T]) -> T | list[T] | None:
    return items if len(items) > 1 else next(iter(items), None)


def joined(specs: Stored) -> str | None:
    return " + ".join(listed(specs)) or None


@dataclass(frozen=True)
class Chain:
    links: Sequence[Plugin[Defense]] = ()

    @classmethod
    def load(cls, specs: Defenses | None) -> Chain:
        if len(listed(specs)) > MAX_DEFENSES:
            raise CloBenchError(f"{len(listed(specs))} defenses are named, and the limit is {MAX_DEFENSES}.")
        return cls([load_defense(spec) for spec in listed(specs)])

    @classmethod
    def load_installed(cls, specs: Stored | Sequence[str]) -> Chain:
        """For model folders, which must never name code to run."""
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
        """The identities of those defenses whose name and options do not say all: others', and ours past version 1."""
        return [each for each in self.identity if each.state or each.version != "1"]

    @property
    def spelt_out(self) -> Stored:
        return stored([link.spelt_out for link in self.links])

    @property
    def slices(self) -> bool:
        return bool(self.of(Slicing))

    @property
    def needs_training(self) -> list[Plugin[Any]]:
        return self.of(Fitted) + self.of(Hardening)

    def of(self, protocol: type) -> list[Plugin[Any]]:
        return [link for link in self.links if isinstance(link.instance, protocol)]

    def sizes(self, size: Size) -> list[Size]:
        """Of the images that each defense gets, and last of those that leave the chain."""

        def after(size: Size, link: Plugin[Defense]) -> Size:
            return link.instance.input_size(size) if isinstance(link.instance, Slicing) else size

        return list(accumulate(self.links, after, initial=size))


def _names_code(spec: str) -> bool:
    """As the defense itself, or in an option, as in `adversarial:attack=mine.py:Attack`."""
    return is_file_plugin(spec) or ".py:" in spec


def locate_defenses(specs: Any) -> Stored:
    """None if one of them is an object."""
    if not all(isinstance(spec, str) for spec in listed(specs)):
        return None
    return stored([str(Path(spec).expanduser().absolute()) if is_file_plugin(spec) else spec for spec in listed(specs)])


def load_defense(spec: str | Defense) -> Plugin[Defense]:
    return load_plugin("defense", spec, Defense)
