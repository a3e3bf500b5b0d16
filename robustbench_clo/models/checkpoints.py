"""Finds a network's weights and normalisation in a checkpoint, wherever a training script has put them."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.models.normalisation import as_options, channel_values, in_unit_range
from robustbench_clo.models.unpickling import read_checkpoint
from robustbench_clo.models.wrappers import Normalisation

PREFERRED = "state_dict_ema", "model_ema", "state_dict", "model"
"""Of several sets of weights, the first of these is taken, as timm does."""
MEAN = re.compile(r"(.*\.)?_?((img|image|pixel|input|data|dataset|norm|normali[sz]e|normali[sz]ation)_)?mean", re.I)
METRIC = re.compile("acc|loss|metric|score|time|grad", re.I)
MAX_DEPTH = 4

type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """A file of weights. It is named as `FILE`, or as `FILE:KEY` to choose one of the networks in it."""

    file: Path
    key: str | None
    dictionaries: dict[str, Mapping[str, Any]]
    """Every dictionary in the file, under the keys that lead to it, each followed by a dot."""

    @classmethod
    def open(cls, path: Path) -> Self:
        name, _, key = path.name.rpartition(":")
        file = path.with_name(name) if name and not path.is_file() else path
        if not file.is_file():
            raise CloBenchError(f"There is no checkpoint {path}.")
        return cls(file, None if file == path else key, dict(_dictionaries(read_checkpoint(file))))

    def weights(self, architecture: str, first: str, head: str) -> tuple[Weights, list[str]]:
        """Return the weights of the network whose first and last are named so, and notes on how they were chosen."""
        sets = dict(self._networks(first, head))
        if not sets:
            raise CloBenchError(
                f"{self.file} does not fit {architecture}: it has no weights named {first} and {head}. Name the "
                "architecture that it was trained with, save `model.state_dict()`, or load it in a file.py:factory."
            )
        if self.key is not None:
            if self.key not in sets:
                raise CloBenchError(f"{self.file} has no network under {self.key!r}. Choose from: {', '.join(sets)}.")
            return sets[self.key], []
        key = next((key for key in PREFERRED if key in sets), None)
        chosen = key or next(iter(sets))
        others = [other for other in sets if not _equal(sets[other], sets[chosen])]
        if others and key is None:
            raise CloBenchError(
                f"{self.file} holds several sets of weights: {', '.join(sets)}. "
                f"Choose one, as in --checkpoint {self.file}:{others[0]}"
            )
        self._refuse_further_layers(sets, chosen, architecture)
        note = f"The checkpoint's weights under {chosen} were used. It also holds {', '.join(others)}: "
        return sets[chosen], [f"{note}give --checkpoint {self.file.name}:{other} for those." for other in others[:1]]

    def _networks(self, first: str, head: str) -> Iterator[tuple[str, Weights]]:
        """Yield each network's key, without the prefixes that torch's wrappers add, and its weights."""
        for place, entries in self.dictionaries.items():
            tensors = {
                name.replace("_orig_mod.", ""): value for name, value in entries.items() if isinstance(value, Tensor)
            }
            for prefix in (name.removesuffix(head) for name in tensors if f".{name}".endswith(f".{head}")):
                if prefix + first in tensors:
                    key = ".".join(part for part in (place + prefix).split(".") if part not in ("", "module"))
                    yield key, {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}

    def _refuse_further_layers(self, sets: dict[str, Weights], chosen: str, architecture: str) -> None:
        """A layer beside the network may be the real head, and then the network's own was never trained."""
        known, own = {id(each) for weights in sets.values() for each in weights.values()}, sets[chosen].values()
        (*_, entries) = (each for each in self.dictionaries.values() if {*map(id, own)} <= {*map(id, each.values())})
        for name, value in entries.items():
            if isinstance(value, Tensor) and value.ndim > 1 and name.endswith("weight") and id(value) not in known:
                raise CloBenchError(
                    f"{self.file} has the layer {name} beside {architecture}. If the model needs it, load the model "
                    f"in a file.py:factory. If not, give --checkpoint {self.file}:{chosen}"
                )

    def normalisation(self) -> Normalisation | None:
        """The mean and standard deviation that the file stores, among its settings or as a layer's buffers."""
        found: dict[Normalisation, str] = {}
        for place, entries in self.dictionaries.items():
            for name in filter(MEAN.fullmatch, entries):
                with suppress(KeyError, TypeError, ValueError):  # it has no partner, or is no setting for images
                    partner = name[:-4] + ("STD" if name.isupper() else "std")
                    each = Normalisation(channel_values(entries[name]), channel_values(entries[partner]))
                    if min(each.std) > 0 and not METRIC.search(place + name):
                        found[in_unit_range(each)] = place + name
        if len(distinct := {as_options(each): place for each, place in found.items()}) > 1:
            listed = " and ".join(f"{options} ({place})" for options, place in distinct.items())
            raise CloBenchError(f"{self.file} stores several normalisations: {listed}. Give the right one.")
        return next(iter(found), None)


def without_settings(weights: Weights, needed: Collection[str]) -> Weights:
    """Leave out the tensors that a script stores among the weights, but that belong to no layer of the network."""
    settings = re.compile(r"[^.]*|(.*\.)?(mean|std|total_ops|total_params)|(criterion|loss\w*)\..*")
    return {name: value for name, value in weights.items() if name in needed or not settings.fullmatch(name)}


def _dictionaries(content: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(content, dict) and depth < MAX_DEPTH:
        # An object such as argparse's Namespace arrives as an empty dictionary with attributes.
        items = [*getattr(content, "__dict__", {}).items(), *dict.items(content)]
        entries = {name: value for name, value in items if isinstance(name, str) and name != "_metadata"}
        yield place, entries
        for name, value in entries.items():
            yield from _dictionaries(value, f"{place}{name}.", depth + 1)


def _equal(weights: Weights, others: Weights) -> bool:
    return weights.keys() == others.keys() and all(value.equal(others[name]) for name, value in weights.items())
