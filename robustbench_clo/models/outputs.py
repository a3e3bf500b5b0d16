"""Turns what a network returns into one logit for each class."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.models.modes import is_readable

type Place = tuple[str | int, ...]
"""The keys, attributes and indices that lead from a network's output to a tensor in it."""

SCORE_NAMES = "logits", "logit", "scores", "probs", "probabilities"


def part_of(output: Any, place: Place) -> Tensor:
    for step in place:
        output = output[step] if isinstance(output, Mapping) or isinstance(step, int) else getattr(output, step)
    return torch.as_tensor(output)


class Scores(nn.Module):
    """Takes the scores out of a network's output, as [images, scores]."""

    def __init__(self, network: nn.Module, place: Place) -> None:
        super().__init__()
        self.network, self.place = network, place

    def forward(self, images: Tensor) -> Tensor:
        return part_of(self.network(images), self.place).reshape(len(images), -1)

    def extra_repr(self) -> str:
        return repr(self.place)


class TwoClasses(nn.Module):
    """Gives two logits for a network whose one output is the logit or the probability of class 1."""

    def __init__(self, network: nn.Module, is_probability: bool) -> None:
        super().__init__()
        self.network, self.is_probability = network, is_probability

    def forward(self, images: Tensor) -> Tensor:
        logit = self._before_sigmoid(images) if self.is_probability else self.network(images)
        # Replayed scores are compared relative to the largest, which must not vanish at the decision boundary.
        return torch.cat([torch.zeros_like(logit), logit], 1).float() - 1

    def _before_sigmoid(self, images: Tensor) -> Tensor:
        """The sigmoid's own input if there is one, since a probability rounds to 1 and then has no gradient."""
        with _Calls("sigmoid", "expit") as calls:
            probability = self.network(images)
        logit: Tensor = probability.float().logit(1e-7)
        for given, result in calls.seen:
            if result.shape[:1] == probability.shape[:1] and result.numel() == len(probability):
                logit = torch.where(result.reshape(-1, 1) == probability, given.reshape(-1, 1), logit)
        return logit


class _Calls(TorchFunctionMode):
    """Records the first argument and the result of each call to torch's functions of these names."""

    def __init__(self, *names: str) -> None:
        self.names, self.seen = names, list[tuple[Tensor, Tensor]]()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "").partition(".")[0] in self.names and is_readable(result):
            self.seen.append((args[0], result))
        return result


def with_logits(network: nn.Module, images: Tensor, classes: int | None = None) -> nn.Module:
    """The network wrapped so that it returns [images, classes], or the network itself if it does.

    `images` are synthetic, so that the choice is the same for all data.
    """
    output = network(images[:1].clone())
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 1:
        network = Scores(network, place_of_scores(network, images[:1], classes))
        output = network(images[:1].clone())
    return TwoClasses(network, _gives_probability(network, images)) if output.shape == (1, 1) else network


def place_of_scores(network: Callable[[Tensor], Any], images: Tensor, classes: int | None = None) -> Place:
    """Find the scores in the network's output by their name, or else by the layers that they come from."""
    with _Calls("linear") as layers:
        output = network(images.clone())
    found = {place: part_of(output, place) for place in _places(output)}
    found = {place: each for place, each in found.items() if _may_be_scores(each, len(images))}
    if not found:
        shape = f" of {output.dtype} and shape {tuple(output.shape)}" if isinstance(output, Tensor) else ""
        raise CloBenchError(
            f"The model returned a {type(output).__name__}{shape}. It must return scores [images, classes], "
            "alone or in a tuple, a dictionary or an attribute `logits`."
        )
    tests: list[Callable[[Place, Tensor], bool]] = [
        *(lambda place, _, name=name: str(place[-1:]).lower() == str((name,)) for name in SCORE_NAMES),
        lambda _, each: each.numel() == len(images) * (classes or 0),
        lambda _, each: not any(_same(each, features) for features, _ in layers.seen),
        lambda _, each: any(_same_order(each, result) for _, result in layers.seen),
    ]
    for passes in tests:
        found = {place: each for place, each in found.items() if passes(place, each)} or found
    first, *others = found.values()
    if not all(_same_order(first, other) for other in others):
        listed = ", ".join(f"{list(place)} of shape {tuple(each.shape)}" for place, each in found.items())
        raise CloBenchError(
            f"The model returned several tensors that could be its logits: {listed}. "
            "Return only one, or give it the name `logits`."
        )
    return next(iter(found))


def _places(output: Any, depth: int = 2) -> list[Place]:
    if isinstance(output, Tensor) or (isinstance(output, np.ndarray) and output.dtype.kind == "f"):
        return [()]
    parts: dict[Any, Any]
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        parts = {"logits": getattr(output, "logits", None)}
    return [(name, *rest) for name, part in parts.items() if depth for rest in _places(part, depth - 1)]


def _may_be_scores(tensor: Tensor, count: int) -> bool:
    """Whether it has one row of numbers for each image. A network that squeezes its output loses a batch of one."""
    sides = tensor.shape[1:] if tensor.shape[:1] == (count,) else tensor.shape if count == 1 else (2, 2)
    return tensor.is_floating_point() and sum(side > 1 for side in sides) <= 1


def _same(tensor: Tensor, other: Tensor) -> bool:
    return tensor.flatten().tolist() == other.flatten().tolist() if tensor.numel() == other.numel() else False


def _same_order(scores: Tensor, others: Tensor) -> bool:
    """Whether both rank the first image's classes alike, as logits and their softmax do."""
    if scores.numel() != others.numel():
        return False
    first, second = (torch.atleast_2d(each.squeeze())[0].flatten().cpu() for each in (scores, others))
    return bool((second[first.argsort()].diff() >= 0).all())


def _gives_probability(network: nn.Module, images: Tensor) -> bool:
    """Whether a network's one output is a probability.

    It is not if a dense or convolutional layer gives it, or if any input, however wild, takes it outside [0, 1].
    """
    with _Calls("linear", "conv2d") as layers:
        outputs = [network(images[:1].clone())]
    if any(_same(outputs[0], result) for _, result in layers.seen) and outputs[0].item() not in (0, 1):
        return False
    for batch in images, 1 - images, 100 * images - 50, 50 - 100 * images:
        with suppress(CloBenchError), explained("A model may refuse pixels outside [0, 1]"):
            outputs.append(network(batch.clone()))
    return not any(((each < 0) | (each > 1)).any() for each in outputs)
