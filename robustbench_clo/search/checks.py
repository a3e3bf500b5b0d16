"""Detects gradient masking and randomness, which make a model look robust, and builds the attacker's view of it."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.intervals import wilson
from robustbench_clo.core.logits import are_probabilities, finite
from robustbench_clo.core.randomness import generator_states, seeded
from robustbench_clo.models.defense_hooks import SearchScores, for_search
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.modes import is_plain
from robustbench_clo.runtime.engine import Engine, gives_gradients
from robustbench_clo.search.unmasking import Log, read_inner_logits, with_bpda

Flag = Literal["probabilities", "saturated", "labels-only", "hidden-gradients", "no-gradients", "random", "chance"]
UNKNOWN_TRAINING = "training-images-unknown"
"""The flag of a model folder that has lost the fingerprints of its training images."""

ROUNDING = 2e-4
"""Scores count as equal if they differ by at most this fraction of the largest score."""
REPEATS = 5
"""One image is run this many times, to notice a model that has a random generator of its own."""
MIN_EOT_SAMPLES, MAX_EOT_SAMPLES = 2, 8
MAX_NOISE = 0.005
"""EOT samples are averaged until the noise is at most this fraction of the logits' range."""


@dataclass(frozen=True)
class AttackerView:
    """The classifier as the attacker runs it, in fp32, and what the checks found. Its labels are the original's."""

    engine: Engine
    flags: tuple[Flag, ...]


def at_chance(correct: int, n: int, chance: float) -> bool:
    """Whether an accuracy of `correct` in `n` cannot be told from guessing, whose accuracy is `chance`."""
    return n >= 10 and correct / n < max(0.5, 1.2 * chance) and wilson(correct, n)[0] <= chance


def examine(original: Engine, image: Tensor) -> AttackerView:
    """Run the checks on `image` [1, 3, height, width] and on synthetic images, and remedy what they find."""
    images = torch.cat([image.cpu(), fixed_images(image.shape[2:])]).to(original.device)
    with seeded(0, original.device):
        smooth = for_search(original.module)
        engine = original if smooth is original.module else replace(original, module=smooth)
        scores, random = _scores_and_randomness(engine, images)
        if engine is not original and not (isinstance(smooth, SearchScores) and smooth.covers_output):
            random |= _scores_and_randomness(original, images)[1]
        engine, flags = (engine, []) if isinstance(smooth, SearchScores) else _restore_logits(engine, images, scores)
        if not gives_gradients(engine, images[:2]):
            engine, restored = _restore_gradients(engine, images[:2], read_logits=not flags)
            flags.append("hidden-gradients" if restored else "no-gradients")
        if random:
            flags.append("random")
            engine = replace(engine, pads=False)
            engine = replace(engine, eot_samples=_eot_samples(engine, images))
    return AttackerView(engine, tuple(flags))


def _scores_and_randomness(engine: Engine, images: Tensor) -> tuple[Tensor, bool]:
    """The images' scores, and whether the model is random."""
    state = generator_states(engine.device)
    scores = finite(engine.logits(images))
    alone = [engine.logits(images[:1]) for _ in range(1 if is_plain(engine.module) else REPEATS)]
    random = state != generator_states(engine.device) or any(_differ(alone[0], again) for again in alone)
    if not random and _differ(alone[0], scores[:1]):
        raise CloBenchError(
            "The model gives other scores for the same image in another batch, so a success could be luck. "
            "Turn off any statistics taken across the batch."
        )
    return scores, random


def _restore_logits(engine: Engine, images: Tensor, scores: Tensor) -> tuple[Engine, list[Flag]]:
    """Undo a softmax or another saturating last step, and notice a model that gives only labels."""
    ranked = scores.sort(1).values
    one_hot = bool((ranked == ranked[0]).all() and ranked[0, 0] == ranked[0, -2] < ranked[0, -1])
    if are_probabilities(scores).all():
        if (inner := read_inner_logits(engine, images, otherwise=Log())) is not None:
            return replace(engine, module=inner), ["probabilities"]
        engine = replace(engine, module=nn.Sequential(engine.module, Log()))
        if not one_hot:
            return engine, ["probabilities"]
    elif (inner := read_inner_logits(engine, images, nn.Identity(), only_if_nonlinear=True)) is not None:
        return replace(engine, module=inner), ["saturated"]
    if one_hot and not gives_gradients(engine, images[:2]):
        return replace(engine, labels_only=True), ["labels-only"]
    return engine, []


def _differ(scores: Tensor, others: Tensor) -> bool:
    return bool((finite(scores) - finite(others)).abs().max() > ROUNDING * scores.abs().max())


def _restore_gradients(engine: Engine, images: Tensor, read_logits: bool) -> tuple[Engine, bool]:
    """Try an inner layer's logits, and then BPDA. Return the engine, and whether either gave gradients."""
    if read_logits and (inner := read_inner_logits(engine, images, nn.Identity())) is not None:
        engine = replace(engine, module=inner)
        if gives_gradients(engine, images):
            return engine, True
    if (bpda := with_bpda(engine, images)) is not None:
        return replace(engine, module=bpda), True
    return replace(engine, gradients=False), False


def _eot_samples(engine: Engine, images: Tensor) -> int:
    logits = torch.stack([engine.logits(images) for _ in range(MAX_EOT_SAMPLES)])
    noise = float(logits.std(0).mean() / (logits.amax(2) - logits.amin(2)).mean().clamp(min=1e-12))
    return min(MAX_EOT_SAMPLES, max(MIN_EOT_SAMPLES, math.ceil((noise / MAX_NOISE) ** 2)))
