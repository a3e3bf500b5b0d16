"""Tries the usual normalisations on clean images, to find one with which the model is clearly better."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import batched

import torch
from torch import Tensor

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.logits import finite
from robustbench_clo.core.randomness import seeded
from robustbench_clo.models.adapting import is_grey
from robustbench_clo.models.normalisation import USUAL, as_options
from robustbench_clo.models.wrappers import Normalisation
from robustbench_clo.runtime.engine import Engine

SCREENED, TESTED = 48, 256
"""All normalisations are tried on so many images, and those that gain on them are tested on up to so many."""
FALSE_ALARMS = 0.001
"""The highest chance that the check stops a model for which no other normalisation is better."""
MIN_GAIN = 0.05

type Labelled = Iterable[tuple[Tensor, int]]
"""8-bit images, each with the index of its class."""


def advice_on_normalisation(
    engine: Engine, in_use: Normalisation, scored: Labelled, tested: Callable[[], Labelled]
) -> str | None:
    """Say which usual normalisation is clearly better than the one in use, if any is.

    It screens them on `scored`, and reads `tested` only if one gains there. Alternatives are screened on the images
    that the model gets wrong, so a model that is right costs about one pass for each image.
    """
    grey = is_grey(engine.module)
    others = {
        name: each
        for name, each in USUAL.items()
        if each != in_use and (len(each.mean) == 1 if grey else "MNIST" not in name)
    }
    alpha = FALSE_ALARMS / len(others)
    with seeded(0, engine.device):
        sample = list(scored)
        right = _correct(engine, in_use, in_use, sample)
        wrong = [each for each, is_right in zip(sample, right, strict=True) if not is_right]
        promising = {}
        for name, other in others.items():
            gains = sum(_correct(engine, in_use, other, wrong)) >= min(2, len(sample) // 8 + 1)
            if gains and sum(_correct(engine, in_use, other, sample)) > sum(right):
                promising[name] = other
        if not promising:
            return None
        labels, own, found = list[int](), list[bool](), {name: list[bool]() for name in promising}
        for part in batched(tested(), SCREENED, strict=False):
            labels += [label for _, label in part]
            own += _correct(engine, in_use, in_use, part)
            for name, other in promising.items():
                found[name] += _correct(engine, in_use, other, part)
    better = [name for name in promising if _clearly_better(found[name], own, labels, alpha)]
    if not better:
        return None
    best = max(better, key=lambda name: sum(found[name]))
    return (
        f"The model's normalisation looks wrong. Of {len(own)} clean images it gets {sum(own)} right as it is, and "
        f"{sum(found[best])} with {best}. Give the values that it was trained with, probably "
        f"{as_options(promising[best])}."
    )


def _correct(
    engine: Engine, in_use: Normalisation, tried: Normalisation, sample: Sequence[tuple[Tensor, int]]
) -> list[bool]:
    """Which images the model gets right under the tried normalisation. None, if it cannot run on such inputs."""
    (mean, std), (own_mean, own_std) = tried.tensors(), in_use.tensors()
    found: list[bool] = []
    with suppress(CloBenchError):
        for part in engine.batches(len(sample)):
            images, labels = zip(*sample[part], strict=True)
            shifted = (to_unit(torch.stack(images)) - mean) / std * own_std + own_mean  # the model's own step undoes it
            found += (finite(engine.logits(shifted.to(engine.device))).argmax(1) == torch.tensor(labels)).tolist()
        return found
    return [False] * len(sample)


def _clearly_better(other: list[bool], own: list[bool], labels: list[int], alpha: float) -> bool:
    """Whether `other` wins McNemar's exact test, by a gain that matters, and not just by naming the largest class."""
    pairs = Counter(zip(other, own, strict=True))
    wins, losses = pairs[True, False], pairs[False, True]
    p_value = sum(math.comb(wins + losses, fewer) for fewer in range(losses + 1)) / 2 ** (wins + losses)
    margin = MIN_GAIN * len(labels)
    largest_class = max(Counter(labels).values(), default=0)
    return bool(p_value <= alpha and wins - losses >= margin and sum(other) >= largest_class + margin)
