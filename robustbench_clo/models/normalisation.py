"""The mean and standard deviation that a network's input is normalised with."""

import copy
import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from torch import nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.models.wrappers import NONE, Described, Normalisation, Normalized, Standardized

USUAL = {
    "no normalisation": NONE,
    "ImageNet's normalisation": Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR's normalisation": Normalisation((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    "pytorch-cifar's normalisation": Normalisation((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "MNIST's normalisation": Normalisation((0.1307,), (0.3081,)),
    "inputs from -1 to 1": Normalisation((0.5,), (0.5,)),
    "inputs from 0 to 255": Normalisation((0.0,), (1 / 255,)),
}


def parse_normalisation(mean: Any, std: Any) -> Normalisation | None:
    """Check the options `mean` and `std`. The result is None if neither is given."""
    if mean is None and std is None:
        return None
    if mean is None or std is None:
        raise CloBenchError("Give --mean and --std together. A mean of 0 or a std of 1 changes nothing.")
    with explained("--mean and --std cannot be read", "Give each one number, or three as in 0.49,0.48,0.45."):
        found = Normalisation(channel_values(mean), channel_values(std))
    if min(found.std) <= 0:
        raise CloBenchError("Every value of --std must be above 0.")
    if in_unit_range(found) != found:
        fix = as_options(in_unit_range(found))
        raise CloBenchError(f"--mean and --std apply to images in [0, 1], and these are for 0 to 255. Give {fix}.")
    return found


def channel_values(given: Any) -> tuple[float, ...]:
    """Read one or three numbers from text, a number, a sequence or an array. Three equal ones become one."""
    if isinstance(given, str):
        given = map(Fraction, re.findall(r"[^\s,;()\[\]]+", given))
    elif hasattr(given, "reshape"):
        given = given.reshape(-1).tolist()
    values = tuple(map(float, given if isinstance(given, Iterable) else [given]))
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise ValueError(f"found {list(values)}")
    return values[:1] if len(set(values)) == 1 else values


def in_unit_range(given: Normalisation) -> Normalisation:
    """Convert a normalisation of pixels from 0 to 255, which shows in its size, to one of pixels in [0, 1]."""
    if max(*given.mean, *given.std) <= 2:
        return given
    return Normalisation(*(tuple(value / 255 for value in values) for values in given))


def as_options(normalisation: Normalisation) -> str:
    """Write the normalisation as it is given on the command line."""
    mean, std = (",".join("1/255" if each == 1 / 255 else f"{each:g}" for each in values) for values in normalisation)
    return f"--mean {mean} --std {std}"


def normalised(network: nn.Module, normalisation: Normalisation | None) -> nn.Module:
    """The network with this normalisation in place of any that loading gave it. The given object stays as it is."""
    if normalisation is None:
        return network
    if not isinstance(network, Described):
        inner = network.network if isinstance(network, Standardized) else network
        return inner if normalisation == NONE else Standardized(inner, normalisation)
    if not isinstance(network, Normalized) or network.history:
        raise CloBenchError("A model from `train` keeps the normalisation it was trained with. Drop --mean and --std.")
    changed = copy.copy(network)
    changed._buffers, changed.assumed = {}, None
    changed.preprocessing = network.preprocessing | normalisation._asdict()
    normalisation.register_in(changed)
    return changed.to(network.mean.device)


def assumed_normalisation(network: nn.Module) -> Normalisation | None:
    """The normalisation in front of the network if nothing vouches for it, or None if it is published or given."""
    if isinstance(network, Described):
        return network.assumed
    return None if any(isinstance(layer, Described | Standardized) for layer in network.modules()) else NONE
